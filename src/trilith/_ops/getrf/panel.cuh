// What the kernels share that factor a panel with partial pivoting.
//
// A team of threads owns a few whole columns. It applies each column to their left as that is published, and then
// factors and publishes its own. Rows are never moved meanwhile: each only has the position that swaps would give it.
#include "_kernels/view.cuh"
#include "_ops/getrf/candidate.cuh"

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
