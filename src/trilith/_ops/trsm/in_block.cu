// Systems that fit in shared memory. A thread block takes a few matrices, and each of its threads solves one vector.
#include "_kernels/view.cuh"

struct Sweep { FIELDS_OF(Sweep, l, b, x, mirror, mirrors_x, batch); };

constexpr int kWidth = WIDTH;
constexpr int kThreads = 128, kTeams = kThreads / kWidth;  // a team of lanes copies a square

using Line = Vector<kWidth>;

// A part of L, by columns, with reciprocals on L's diagonal.
struct Square {
  struct {
    Line line;
    Word raise;  // the first is the reciprocal's, and the others are padding against bank conflicts
  } columns[kWidth];

  Real& at(int row, int column) { return columns[column].line.at[row]; }
};
static_assert(sizeof(Square) == SQUARE_BYTES);

struct InBlockSolve { FIELDS_OF(InBlockSolve, first, last, sweeps, matrices, vectors, parts); };

// A thread block's systems. In shared memory, each matrix has its lower squares and a word of padding. The vectors
// follow, side by side. Nothing depends on the entries past n, so they are left as they are.
class ResidentSystems {
 public:
  explicit ResidentSystems(const InBlockSolve& solve)
      : n(solve.first.l.rows), side(divide_up(n, kWidth)), height(solve.vectors), pitch(solve.matrices * height | 1) {
    const unsigned parts = solve.parts;
    first_matrix = blockIdx.x / parts * solve.matrices, first_vector = Index(blockIdx.x % parts) * height;
    matrices = min(solve.matrices, solve.first.batch - first_matrix);
    vectors = min(solve.vectors, solve.first.x.rows - first_vector);
  }

  // An inverse's second sweep counts its vectors from the end too.
  void reverse(bool is_inverse) {
    if (has_own_vector())
      for (int index = 0; index < n / 2; ++index) {
        const Real early = entry(threadIdx.x, index);
        entry(threadIdx.x, index) = entry(threadIdx.x, n - 1 - index), entry(threadIdx.x, n - 1 - index) = early;
      }
    if (is_inverse) first_vector = n - first_vector - vectors, counts_down = true;
  }

  void set_to_identity() const {
    if (has_own_vector())
      for (int index = 0; index < n; ++index) entry(threadIdx.x, index) = index == first_vector + own_vector();
  }

  void start_loading_factors(const Views& factors) const {
    for (int strip = threadIdx.x / kWidth; strip < matrices * side; strip += kTeams) {
      const int matrix = strip / side, row = strip % side;
      View l = factors.view(first_matrix + matrix);
      const Real diagonal = l.diagonal_or_one(row * kWidth + lane() % kWidth);
      l.highest = -1;
      Square* squares = squares_of(matrix, row);
      for (int column = 0; column <= row; ++column)
        l.from(row * kWidth, column * kWidth).for_each<kWidth>([&](int i, int k, const Real* from, bool counts) {
          if (counts) cp_async(&squares[column].at(i, k), from);
        });
      const Reciprocal reciprocal = Reciprocal::of(diagonal);
      auto& own = squares[row].columns[lane() % kWidth];
      own.line.at[lane() % kWidth] = reciprocal.of_raised, own.raise.at[0] = reciprocal.raise;
    }
  }

  // Calls `visit(entry in shared memory, its address)` for the entries that count.
  template <class Visit> void for_each_entry_of(const Views& views, Visit visit) const {
    const int bands = divide_up(vectors, kWidth), step = counts_down ? -1 : 1;
    for (int strip = threadIdx.x / kWidth; strip < matrices * bands; strip += kTeams) {
      const int matrix = strip / bands, top = strip % bands * kWidth;
      View band = views.view(first_matrix + matrix, first_vector + top);
      band.rows = vectors - top;
      for (int left = 0; left < n; left += kWidth) {
        Real* corner = &entry(matrix * height + place_of(top), left);
        band.from(0, left).for_each<kWidth>([&](int i, int k, Real* address, bool counts) {
          if (counts) visit(corner[k * pitch + i * step], address);
        });
      }
    }
  }

  // All lanes go through the same squares together, so that those of one matrix share their loads.
  // Each square's terms are summed apart, which halves the error on Gaussian-process matrices.
  // The zeros that an inverse's vector starts with are no terms: Inf or NaN in L must not reach it through them.
  void substitute(const Views& x) const {
    if (!has_own_vector()) return;
    const Range wanted = x.view(0, first_vector + own_vector()).columns_in(0);
    for (int row = 0; row * kWidth < wanted.end; ++row) {
      const Square* squares = squares_of(threadIdx.x / height, row);
      Line rest, sum;
      UNROLLED for (int k = 0; k < kWidth; ++k) rest.at[k] = own_entry(row, k);
      for (int column = 0; column < row; ++column) {
        if ((column + 1) * kWidth <= wanted.first) continue;
        sum = {};
        UNROLLED for (int k = 0; k < kWidth; ++k)
          add(sum, own_entry(column, k), squares[column].columns[k].line, 0, column * kWidth + k >= wanted.first);
        UNROLLED for (int k = 0; k < kWidth; ++k) rest.at[k] -= sum.at[k];
      }
      sum = {};
      UNROLLED for (int k = 0; k < kWidth; ++k) {
        const Line column = squares[row].columns[k].line;
        const Reciprocal reciprocal = {squares[row].columns[k].raise.at[0], column.at[k]};
        const Real solved = own_entry(row, k) = reciprocal.times(rest.at[k] - sum.at[k]);
        add(sum, solved, column, k + 1, row * kWidth + k >= wanted.first);
      }
    }
  }

 private:
  const int n, side, height, pitch;
  Index first_matrix, first_vector;
  int matrices, vectors;
  bool counts_down = false;

  bool has_own_vector() const { return threadIdx.x < matrices * height && threadIdx.x % height < vectors; }
  int place_of(int vector) const { return counts_down ? vectors - 1 - vector : vector; }
  int own_vector() const { return place_of(threadIdx.x % height); }

  Word* words_of(int matrix) const {
    return &shared_memory<Word>() + matrix * (side * (side + 1) / 2 * int(sizeof(Square) / sizeof(Word)) + 1);
  }
  Square* squares_of(int matrix, int row) const { return row_of(reinterpret_cast<Square*>(words_of(matrix)), row); }
  Real* entries() const { return reinterpret_cast<Real*>(words_of(matrices)); }
  Real& entry(int thread, int index) const { return entries()[index * pitch + thread]; }
  Real& own_entry(int square, int k) const { return entry(threadIdx.x, square * kWidth + k); }

  static void add(Line& sum, Real solved, const Line column, int first, bool counts) {
    UNROLLED for (int i = first; i < kWidth; ++i) sum.at[i] = counts ? fma(solved, column.at[i], sum.at[i]) : sum.at[i];
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS_PER_SM)
solve_in_block(const __grid_constant__ InBlockSolve solve) {
  const Sweep &first = solve.first, &last = solve.last;
  ResidentSystems systems(solve);
  pdl_launch_dependents();
  pdl_wait();

  if (first.b.is_empty()) systems.set_to_identity();
  else systems.for_each_entry_of(first.b, [](Real& entry, const Real* from) { cp_async(&entry, from); });
#pragma unroll 1
  for (int turn = 0; turn < solve.sweeps; ++turn) {
    const Sweep& sweep = turn ? last : first;
    systems.start_loading_factors(sweep.l);
    if (turn) systems.reverse(first.b.is_empty());
    cp_async_wait_all();
    __syncthreads();
    systems.substitute(sweep.x);
    __syncthreads();
  }
  systems.for_each_entry_of(last.x, [](const Real& entry, Real* to) { *to = entry; });
  if (!last.mirror.is_empty())
    systems.for_each_entry_of(last.mirror, [&](const Real& entry, Real* to) { *to = last.mirrors_x ? entry : 0; });
}
