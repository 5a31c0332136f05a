// Reductions over a warp's lanes.
#include "_kernels/real.cuh"

// Over so many neighbours, a power of two. Each gets the result.
template <class T, class Join> T over_lanes(int lanes, T own, Join join) {
  UNROLLED for (int distance = 1; distance < lanes; distance *= 2) own = join(own, from_lane(lane() ^ distance, own));
  return own;
}

template <class T> T sum_over_lanes(int lanes, T own) {
  return over_lanes(lanes, own, [](T x, T y) { return x + y; });
}

// None may be NaN.
template <class T> T largest_over_lanes(int lanes, T own) {
  return over_lanes(lanes, own, [](T x, T y) { return max(x, y); });
}

// Each round halves a lane's sums, and doubles the lanes that they are over. The last is in all of its column's lanes.
template <int kCount, int kDistance = kWarp / 2> Real column_sums(const Vector<kCount>& own) {
  if constexpr (kDistance == 0) {
    return own.at[0];
  } else {
    constexpr int kHalf = kCount / 2;
    const bool is_upper = lane() & kDistance;
    Vector<(kCount + 1) / 2> sums;
    UNROLLED for (int i = 0; i < (kCount + 1) / 2; ++i) {
      const Real lower = own.at[i], upper = own.at[kHalf + i];
      sums.at[i] = (is_upper ? upper : lower) + from_lane(lane() ^ kDistance, is_upper ? lower : upper);
    }
    return column_sums<(kCount + 1) / 2, kDistance / 2>(sums);
  }
}
