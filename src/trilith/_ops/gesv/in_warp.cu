// A whole solve or inverse of order up to 32. Part of a warp factors the matrix, and then each lane takes a vector.
// Where there are more vectors than lanes, other parts factor it again.
#include "_ops/getrf/rows.cuh"

struct SmallSystems { FIELDS_OF(SmallSystems, a, b, x, info, info_stride, is_transposed, batch, groups); };

struct Scratch {
  Line pivot_rows[2];
  Line columns[kLength];  // of the factors, or of their transposes
  Square square;
  int rows[kWidth];  // of the matrix, by position
};

// Substitutes forward and back. One triangle's diagonal is ones: the first's, unless they are transposed.
inline void substitute(Line& x, const Line (&columns)[kLength], int n, bool is_transposed) {
  UNROLLED for (int j = 0; j < kLength; ++j) {
    if (j >= n) break;
    const Line column = columns[j];
    if (is_transposed) x.at[j] /= column.at[j];
    UNROLLED for (int i = j + 1; i < kLength; ++i) x.at[i] = fma(-column.at[i], x.at[j], x.at[i]);
  }
  UNROLLED for (int j = kLength - 1; j >= 0; --j) {
    if (j >= n) continue;
    const Line column = columns[j];
    if (!is_transposed) x.at[j] /= column.at[j];
    UNROLLED for (int i = 0; i < j; ++i) x.at[i] = fma(-column.at[i], x.at[j], x.at[i]);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) gesv_in_warp(const __grid_constant__ SmallSystems systems) {
  Scratch& scratch = own_scratch<Scratch>();
  const Index matrix = own_matrix() / systems.groups, first_vector = own_matrix() % systems.groups * kLength;
  const int own = own_line(), n = systems.a.rows;
  const bool exists = matrix < systems.batch, is_transposed = systems.is_transposed;
  pdl_launch_dependents();
  pdl_wait();

  const FactoredRow row(systems.a.view(matrix), exists, true, scratch.square, scratch.pivot_rows);
  if (exists && own == 0 && first_vector == 0) systems.info[matrix * systems.info_stride] = row.info;
  if (own < kLength) {
    scratch.rows[row.position] = own;
    if (is_transposed) scratch.columns[row.position] = row.entries;
    else UNROLLED for (int k = 0; k < kLength; ++k) scratch.columns[k].at[row.position] = row.entries.at[k];
  }
  __syncwarp();

  // The vectors are the rows of b and x. Their entries are swapped on the way in, or if transposed on the way out.
  const View b = systems.b.view(matrix, first_vector), x = systems.x.view(matrix, first_vector);
  const int vectors = exists ? min(x.rows, kLength) : 0;
  Line vector = {};
  UNROLLED for (int k = 0; k < kLength; ++k) {
    if (k >= n || own >= vectors) break;
    const int source = is_transposed ? k : scratch.rows[k];
    vector.at[k] = systems.b.is_empty() ? Real(source == own) : *b.address(own, source);
  }
  substitute(vector, scratch.columns, n, is_transposed);

  transpose(vector, scratch.square);
  if (own >= n) return;
  Real* entry = x.address(0, is_transposed ? scratch.rows[own] : own);
  UNROLLED for (int k = 0; k < kLength; ++k, entry += x.row_stride)
    if (k < vectors) *entry = vector.at[k];
}
