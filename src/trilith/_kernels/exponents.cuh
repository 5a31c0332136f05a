// Exact scaling by powers of two, over the type's whole range and with its subnormal numbers.
#include "_kernels/real.cuh"

constexpr int kBias = kIs<float> ? 127 : 1023, kRaise = 64;
constexpr int kLeastExponent = -kBias - kRaise;  // that of zero. Inf and NaN have kBias + 1

inline int scaling_exponent(Real x) {
  return fabs(x) < 1 ? exponent_of(x * Real(0x1p64)) - kRaise : exponent_of(x);
}

// x * 2^exponent, where that power need not be in range.
inline Real scaled_by(Real x, int exponent) {
  return x * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1));
}

// For an exponent that is not positive.
inline Real power_of_two_or_zero(int exponent) { return power_of_two(max(exponent, -kBias)); }

inline int largest_in_warp(int exponent) {
  return __reduce_max_sync(kAllLanes, unsigned(exponent - kLeastExponent)) + kLeastExponent;
}
