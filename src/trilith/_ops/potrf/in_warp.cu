// Matrices of order up to 32, a row to a lane.
#include "_kernels/lines.cuh"

struct CholeskyProblem { FIELDS_OF(CholeskyProblem, a, l, info, batch, n); };

// One matrix's shared memory.
struct Scratch {
  Vector<kWidth> pivot_columns[2];  // two in turn, which saves a barrier a pivot
  Square square;
};

// This lane's row of the lower triangle. Every other entry is zero.
inline Line load_row(const View& a, bool exists, Scratch& scratch) {
  const int own = own_line(), n = exists ? a.rows : 0;
  if (!a.is_row_major()) return load_line(a.address(own, 0), a.column_stride, 0, own < n ? own + 1 : 0);
  // Neighbouring lanes should touch neighbouring addresses, so here they take a column each.
  Line line = load_line(a.address(0, own), a.row_stride, own, n);
  transpose(line, scratch.square);
  return line;
}

// The row has a zero on the diagonal, in place of `root`.
inline void store_row(Line& line, Real root, const View& l, bool exists, Scratch& scratch) {
  const int own = own_line();
  if (l.is_row_major()) transpose(line, scratch.square);
  if (!exists || own >= l.rows) return;
  const View by_lines = l.is_row_major() ? l.transposed() : l;
  Real* entry = by_lines.address(own, 0);
  UNROLLED for (int k = 0; k < kLength; ++k, entry += by_lines.column_stride)
    if (k < l.rows) *entry = k == own ? root : line.at[k];
}

// Finishes column k below the diagonal and takes it out of the later ones. Returns its pivot.
inline Real eliminate(Line& row, int k, Scratch& scratch) {
  const Real pivot = __shfl_sync(kAllLanes, row.at[k], k, kWidth), entry = row.at[k] * rsqrt(pivot);
  row.at[k] = own_line() > k ? entry : 0;

  Vector<kWidth>& column = scratch.pivot_columns[k % 2];
  column.at[own_line()] = entry;
  __syncwarp();
  const Vector<kWidth> below = column;
  UNROLLED for (int later = k + 1; later < kLength; ++later)
    row.at[later] = fma(-entry, below.at[later], row.at[later]);
  return pivot;
}

extern "C" __global__ void __launch_bounds__(kThreads, 32 / sizeof(Real))
cholesky_in_warp(const CholeskyProblem problem) {
  Scratch& scratch = own_scratch<Scratch>();
  const Index index = own_matrix();
  const int n = problem.n;
  const bool exists = index < problem.batch;
  pdl_launch_dependents();
  pdl_wait();

  Line row = load_row(problem.a.view(index, n), exists, scratch);
  Real own_pivot = 1;
  UNROLLED for (int k = 0; k < kLength; ++k) {
    const Real pivot = eliminate(row, k, scratch);
    if (own_line() >= k) own_pivot = pivot;
  }
  const Real root = root_from_reciprocal(own_pivot, rsqrt(own_pivot));
  const int info = first_failure(own_line() < n && !(root > 0));
  if (exists && own_line() == 0) problem.info[index] = info;
  store_row(row, root, problem.l.view(index, n), exists, scratch);
}
