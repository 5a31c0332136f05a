// Powers of two that bring a positive definite matrix into FP16's range without rounding.
//
// With S = diag(scales), the kernels factor S A S, whose factor is S L. Since |L[i, j]| <= sqrt(A[i, i]),
// the diagonal alone says how far each row may be scaled up. In FP64 the same scales keep pivots normal.
#include "_tiles/block.cuh"

inline int exponent_of(float x) { return (__float_as_int(x) >> 23 & 0xff) - 127; }
inline int exponent_of(double x) { return (__double_as_longlong(x) >> 52 & 0x7ff) - 1023; }

inline Real power_of_two(int exponent) {
  if constexpr (sizeof(Real) == 8) return __longlong_as_double(Index(exponent + 1023) << 52);
  else return __int_as_float((exponent + 127) << 23);
}

// Takes sqrt(diagonal) to between 2^14 and 2^15.
inline Real scale_for(Real diagonal) { return power_of_two(14 - (exponent_of(diagonal) >> 1)); }

inline Real inverse_of(Real scale) { return power_of_two(-exponent_of(scale)); }

// A block of A to the same block of S A S, given its rows' and its columns' scales. The product of two could overflow.
inline Block scaled(Block block, const Real* rows, const Real* columns) {
  for_each_entry([&](int r, int c) {
    const auto pair = reinterpret_cast<const Vector<2>&>(columns[patch_column(c / 2 * 2)]);
    block.at[r][c] = block.at[r][c] * rows[patch_row(r)] * pair.at[c % 2];
  });
  return block;
}
