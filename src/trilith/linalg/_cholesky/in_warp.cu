// Matrices up to WIDTH <= 32 wide. WIDTH lanes factor each, a row to a lane, so several share a warp.
#include "linalg/_cholesky/arguments.cuh"

constexpr int kWidth = WIDTH;
constexpr int kThreads = 128;

using Line = Real[kWidth];

// One matrix's shared memory.
struct Scratch {
  Vector<kWidth> pivot_columns[2];  // two in turn, which saves a barrier a pivot
  Real square[kWidth][kWidth + 1];  // padded against bank conflicts
};

inline int own_line() { return threadIdx.x % kWidth; }

inline void transpose(Line& line, Scratch& scratch) {
  UNROLLED for (int k = 0; k < kWidth; ++k) scratch.square[own_line()][k] = line[k];
  __syncwarp();
  UNROLLED for (int k = 0; k < kWidth; ++k) line[k] = scratch.square[k][own_line()];
  __syncwarp();
}

// This lane's row of the lower triangle. Every other entry is zero.
// Neighbouring lanes should touch neighbouring addresses, so in a row-major matrix they take a column each.
inline void load_row(Line& line, const Matrix& a, Scratch& scratch) {
  const int own = own_line();
  if (a.is_row_major()) {
    const Real* column = a.address(0, own);
    UNROLLED for (int k = 0; k < kWidth; ++k) line[k] = own <= k && k < a.n ? column[k * a.row_stride] : 0;
    transpose(line, scratch);
  } else {
    const Real* row = a.address(own, 0);
    UNROLLED for (int k = 0; k < kWidth; ++k) line[k] = k <= own && own < a.n ? row[k * a.column_stride] : 0;
  }
}

inline void store_row(Line& line, const Matrix& l, Scratch& scratch) {
  const int own = own_line();
  const bool by_columns = l.is_row_major();
  if (by_columns) transpose(line, scratch);
  Real* first = by_columns ? l.address(0, own) : l.address(own, 0);
  const Index stride = by_columns ? l.row_stride : l.column_stride;
  UNROLLED for (int k = 0; k < kWidth; ++k) {
    if (l.holds(own, k)) first[k * stride] = line[k];
  }
}

// Finishes column k and takes it out of the later ones. Returns whether its pivot was sound.
inline bool eliminate(Line& row, int k, Scratch& scratch) {
  const Real pivot = __shfl_sync(kAllLanes, row[k], k, kWidth);
  const Real reciprocal = rsqrt(pivot), root = root_from_reciprocal(pivot, reciprocal);
  const Real entry = row[k] * reciprocal;
  row[k] = own_line() > k ? entry : own_line() == k ? root : 0;

  Vector<kWidth>& column = scratch.pivot_columns[k % 2];
  column.at[own_line()] = entry;
  __syncwarp();
  const Vector<kWidth> below = column;
  UNROLLED for (int later = k + 1; later < kWidth; ++later) row[later] = fma(-entry, below.at[later], row[later]);
  return root > 0;
}

extern "C" __global__ void __launch_bounds__(kThreads) cholesky_in_warp(const Problem problem) {
  constexpr int kMatrices = kThreads / kWidth;
  Scratch& scratch = shared_memory<Scratch[kMatrices]>()[threadIdx.x / kWidth];
  const Index index = Index(blockIdx.x) * kMatrices + threadIdx.x / kWidth;
  // Lanes past the end of the batch get an empty matrix: their warp still needs them for its shuffles.
  const int n = index < problem.batch ? problem.n : 0;

  invite_later_work();
  await_earlier_work();
  Line row;
  load_row(row, problem.a.matrix(index, n), scratch);
  int info = 0;
  UNROLLED for (int k = 0; k < kWidth; ++k) {
    if (k < int(problem.n) && !eliminate(row, k, scratch) && info == 0) info = k + 1;
  }
  store_row(row, problem.l.matrix(index, n), scratch);
  if (own_line() == 0 && n > 0) problem.info[index] = info;
}
