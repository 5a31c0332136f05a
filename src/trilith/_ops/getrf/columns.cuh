// A team's columns in registers. Thread t of T has rows t, t + T, and so on.
#include "_ops/getrf/panel.cuh"

constexpr int kDepth = DEPTH, kOwned = OWNED;

using Owned = Vector<kOwned>;

// Only rows that start within the panel's width are ever displaced, so only a thread's first kTracked need a position.
template <int kTracked> class Columns {
 public:
  Owned rows[kDepth];

  Columns(const View& a, int first_column, int thread, int threads) : thread(thread), threads(threads) {
    UNROLLED for (int r = 0; r < kDepth; ++r) {
      open |= unsigned(row_of(r) < a.rows) << r;
      if (r < kTracked) positions[r] = row_of(r);
      UNROLLED for (int c = 0; c < kOwned; ++c)
        rows[r].at[c] = is_open(r) && first_column + c < a.columns ? *a.address(row_of(r), first_column + c) : 0;
    }
  }

  int row_of(int r) const { return thread + r * threads; }
  int position_of(int r) const { return r < kTracked ? positions[r] : row_of(r); }

  // Whether a row exists, and has not been a pivot's.
  bool is_open(int r) const { return open >> r & 1; }

  Candidate candidate_in(int c) const {
    Candidate best;
    UNROLLED for (int r = 0; r < kDepth; ++r)
      if (is_open(r)) best.consider(rows[r].at[c], position_of(r));
    return best;
  }

  // Swaps the positions `step` and `pivot`. The thread that has the pivot's row gives it to `share`.
  template <class Share> void swap(int step, int pivot, Share share) {
    UNROLLED for (int r = 0; r < kDepth; ++r) {
      const bool is_pivot = is_open(r) && position_of(r) == pivot;
      if (is_pivot) share(rows[r]), open ^= 1u << r;
      if (r < kTracked) positions[r] = is_pivot ? step : positions[r] == step ? pivot : positions[r];
    }
  }

  // Below a zero pivot all is zero too, unless rows are not pivoted. Then it stays as it is, as in LAPACK.
  void divide(int c, Real pivot) {
    UNROLLED for (int r = 0; r < kDepth; ++r)
      if (is_open(r) && pivot != 0) rows[r].at[c] /= pivot;
  }

  // Takes a pivot's row out of the columns from `first` on.
  template <class MultiplierOf> void eliminate(int first, const Owned& pivot_row, MultiplierOf multiplier_of) {
    UNROLLED for (int r = 0; r < kDepth; ++r) {
      const Real multiplier = multiplier_of(r);
      UNROLLED for (int c = 0; c < kOwned; ++c)
        if (c >= first && is_open(r)) rows[r].at[c] = fma(-multiplier, pivot_row.at[c], rows[r].at[c]);
    }
  }

  // Each row goes to `place_of(r)`.
  template <class PlaceOf> void store(const View& lu, int first_column, PlaceOf place_of) const {
    UNROLLED for (int r = 0; r < kDepth; ++r)
      UNROLLED for (int c = 0; c < kOwned; ++c)
        if (row_of(r) < lu.rows && first_column + c < lu.columns)
          *lu.address(place_of(r), first_column + c) = rows[r].at[c];
  }

 private:
  const int thread, threads;
  unsigned open = 0;
  int positions[kTracked];
};
