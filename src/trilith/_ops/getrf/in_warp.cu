// A first panel of up to 32 rows and columns, which is most often the whole matrix.
#include "_ops/getrf/panel.cuh"
#include "_ops/getrf/rows.cuh"

struct Scratch {
  Line pivot_rows[2];
  Square square;
};

extern "C" __global__ void __launch_bounds__(kThreads, sizeof(Line) > 128 ? 4 : 8)
lu_in_warp(const __grid_constant__ LuPanel panel) {
  Scratch& scratch = own_scratch<Scratch>();
  const Index matrix = own_matrix();
  const int own = own_line();
  const bool exists = matrix < panel.batch;
  pdl_launch_dependents();
  pdl_wait();

  const FactoredRow row(panel.a.view(matrix), exists, panel.is_pivoted, scratch.square, scratch.pivot_rows);
  const View lu = panel.lu.view(matrix);
  if (!exists || own >= lu.rows) return;
  if (own == 0) panel.info[matrix] = row.info;
  if (own < lu.columns) panel.pivot_at(matrix, own) = row.swapped_with + 1;
  Real* entry = lu.address(row.position, 0);
  UNROLLED for (int k = 0; k < kLength; ++k, entry += lu.column_stride)
    if (k < lu.columns) *entry = row.entries.at[k];
}
