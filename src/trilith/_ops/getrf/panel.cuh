// What the kernels share that factor a panel with partial pivoting.
//
// A team of threads owns a few whole columns. It applies each column to their left as that is published, and then
// factors and publishes its own. Rows are never moved meanwhile: each only has the position that swaps would give it.
#include "_kernels/view.cuh"

struct LuPanel {
  FIELDS_OF(LuPanel, a, lu, pivots, pivot_stride, info, first, is_pivoted, batch, counters);

  int steps() const { return min(a.rows, a.columns); }

  // By one thread, after that of the step before.
  void record(Index matrix, int step, int position, Real pivot) const {
    pivots[matrix * pivot_stride + step] = first + position + 1;
    if (first + step == 0) info[matrix] = 0;
    if (pivot == 0 && info[matrix] == 0) info[matrix] = first + step + 1;
  }

  int position_at(Index matrix, int step) const { return pivots[matrix * pivot_stride + step] - int(first) - 1; }
};

// A candidate for the pivot. Magnitudes go by their bits, so NaN wins and is not lost. As in LAPACK, so does the first
// of equals.
struct Candidate {
  using Bits = BitsOf<sizeof(Real)>::Type;
  Bits magnitude = 0;
  unsigned position = ~0u;

  void consider(Real entry, unsigned at) {
    const Bits bits = reinterpret_cast<const Bits&>(entry) << 1;
    if (bits > magnitude || (bits == magnitude && at < position)) magnitude = bits, position = at;
  }

  Candidate best_in_warp() const {
    const unsigned upper = magnitude >> 8 * sizeof(Bits) - 32;
    Bits most = __reduce_max_sync(kAllLanes, upper);
    if constexpr (kIs<double>)
      most = most << 16 << 16 | __reduce_max_sync(kAllLanes, upper == most ? unsigned(magnitude) : 0);
    return {most, __reduce_min_sync(kAllLanes, magnitude == most ? position : ~0u)};
  }

  // `of_warps` is free again after the thread block's next barrier.
  Candidate best_in_block(Candidate (&of_warps)[kWarp]) const {
    const Candidate own = best_in_warp();
    if (lane() == 0) of_warps[threadIdx.x / kWarp] = own;
    __syncthreads();
    return (lane() < blockDim.x / kWarp ? of_warps[lane()] : Candidate{}).best_in_warp();
  }
};

// Where a team is a thread block. Blocks take their columns from a counter, so each waits only for running ones.
struct BlockTeam {
  Index matrix;
  int first_column;
  int* published;  // how many of its matrix's columns are

  BlockTeam(const LuPanel& panel, int columns_each, int& ticket) {
    if (threadIdx.x == 0) ticket = atomicAdd(panel.counters, 1);
    __syncthreads();
    matrix = ticket % int(panel.batch), first_column = ticket / int(panel.batch) * columns_each;
    published = panel.counters + (1 + matrix) * COUNTER_WORDS;
  }

  void await(int columns) const {
    while (load_acquire(published) < columns) continue;
  }

  void publish(int columns) const {
    __syncthreads();
    if (threadIdx.x == 0) store_release(published, columns);
  }
};
