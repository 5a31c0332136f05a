// LU in part of a warp. A lane keeps its row, which only has the position that swaps would give it.
#include "_kernels/lines.cuh"
#include "_ops/getrf/candidate.cuh"
#include "_ops/getrf/overflow.cuh"

struct FactoredRow {
  Line entries;
  int position;
  int swapped_with;  // the position of the pivot, at the step that has this lane's number
  int info;

  // `pivot_rows` are two in turn, which saves a barrier a step.
  FactoredRow(const View& a, bool exists, bool is_pivoted, Square& square, Line (&pivot_rows)[2]) {
    const int own = own_line(), rows = exists ? a.rows : 0, steps = min(a.rows, a.columns);
    entries = load_own_row(a, exists, square);
    bool is_zero = false;
    position = swapped_with = own;
    UNROLLED for (int step = 0; step < kLength; ++step) {
      if (step >= steps) break;
      Candidate candidate;
      if (own < a.rows && position >= step) candidate = Candidate::of(entries.at[step], position);
      const int pivot = is_pivoted ? candidate.best_in_lanes<kWidth>().position : step;
      if (position == pivot) share_from(step, pivot_rows[step % 2]);
      position = position == pivot ? step : position == step ? pivot : position;
      __syncwarp();
      const Line& above = pivot_rows[step % 2];
      if (own == step) swapped_with = pivot, is_zero = above.at[step] == 0;
      if (position > step && own < rows) eliminate(step, above);
    }
    info = first_failure(is_zero);
    mark_overflows(a, steps);
    __syncwarp();  // the factors may replace `a`
  }

 private:
  // Afterwards, since the steps have no register to spare. Most rows cost only their sum.
  bool has_own_overflow(const View& a) const {
    Real sum = 0, pivot = 0;
    UNROLLED for (Real entry : entries.at) sum += entry;
    if (__builtin_expect(is_finite(sum), true)) return false;
    UNROLLED for (int k = 0; k < kLength; ++k) pivot = k == position ? entries.at[k] : pivot;
    return position < a.columns && has_overflowed(pivot, a, position);
  }

  void mark_overflows(const View& a, int steps) {
    const bool is_own = has_own_overflow(a);
    if (__builtin_expect(first_failure(is_own) && (is_own || position == steps - 1), false))
      UNROLLED for (int k = 0; k < kLength; ++k) entries.at[k] = k == position ? not_a_number() : entries.at[k];
  }

  void share_from(int step, Line& shared) const {
    UNROLLED for (int k = 0; k < kLength; ++k)
      if (k >= step / kWordEntries * kWordEntries) shared.at[k] = entries.at[k];
  }

  void eliminate(int step, const Line& above) {
    Real multiplier[] = {entries.at[step]};
    divide(multiplier, above.at[step]);
    entries.at[step] = multiplier[0];
    UNROLLED for (int k = 0; k < kLength; ++k)
      if (k > step) entries.at[k] = fma(-multiplier[0], above.at[k], entries.at[k]);
  }
};
