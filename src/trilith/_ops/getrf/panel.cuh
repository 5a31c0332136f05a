// What the kernels share that factor a panel with partial pivoting.
//
// Rows are never moved meanwhile: each only has the position that swaps would give it.
#include "_kernels/view.cuh"
#include "_ops/getrf/candidate.cuh"

struct LuPanel {
  FIELDS_OF(LuPanel, a, lu, pivots, pivot_stride, info, first, is_pivoted, batch);

  int steps() const { return min(a.rows, a.columns); }

  int& pivot_at(Index matrix, int step) const { return pivots[matrix * pivot_stride + step]; }

  // By one thread, in the order of the steps. `zero` is the first of some that has a zero pivot, or else negative.
  void report(Index matrix, int first_step, int zero) const {
    if (first + first_step == 0) info[matrix] = 0;
    if (zero >= 0 && info[matrix] == 0) info[matrix] = first + zero + 1;
  }
};
