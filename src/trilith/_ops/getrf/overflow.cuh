// An infinite pivot gives a solve zeros. That is right for a matrix that has Inf, but not if elimination overflowed.
#include "_kernels/view.cuh"

inline bool has_overflowed(Real pivot, const View& a, int column) {
  if (is_finite(pivot)) return false;
#pragma unroll 1
  for (int row = 0; row < a.rows; ++row)
    if (!is_finite(*a.address(row, column))) return false;
  return true;
}

// Threads that meet at the last pivot all write NaN, so their order does not matter.
inline void mark_overflow(Real& pivot, Real& last_pivot, const View& a, int column) {
  if (has_overflowed(pivot, a, column)) pivot = last_pivot = not_a_number();
}
