// The element type of this compilation, and small things that the factorisations and solves need.
#include "_kernels/ptx.cuh"

using Real = REAL;

template <class T> constexpr bool kIs = kIsSame<T, Real>;

// IS_SPLIT: the tensor core lacks the type, so its products take the hi/lo split. With FAST only the high plane counts.
#define HAS_FORMS (IS_SPLIT && !FAST)

constexpr int kBlock = 16;  // the side of the square that a warp holds in registers

template <int kCount> using Vector = Run<Real, kCount>;

// As many as one instruction can move.
constexpr int kWordEntries = 16 / sizeof(Real);
using Word = Vector<kWordEntries>;

template <int kBytes> struct BitsOf { using Type = uint4; };
template <> struct BitsOf<8> { using Type = unsigned long long; };
template <> struct BitsOf<4> { using Type = unsigned; };

// For the caller's matrices. Each entry is touched once, so it should not push the workspace out of the cache.
template <class T> void store_streamed(T* to, T value) {
  using Bits = typename BitsOf<sizeof(T)>::Type;
  __stcs(reinterpret_cast<Bits*>(to), reinterpret_cast<const Bits&>(value));
}

// A lower triangle's blocks lie row by row.
inline int row_start(unsigned row) { return row * (row + 1) / 2; }
template <class Part> Part* row_of(Part* triangle, int row) { return triangle + row_start(row); }

inline int exponent_of(float x) { return (__float_as_int(x) >> 23 & 0xff) - 127; }
inline int exponent_of(double x) { return (__double_as_longlong(x) >> 52 & 0x7ff) - 1023; }

inline Real power_of_two(int exponent) {
  if constexpr (kIs<double>) return __longlong_as_double(Index(exponent + 1023) << 52);
  else return __int_as_float((exponent + 127) << 23);
}

inline bool is_finite(Real x) { return x - x == 0; }

inline Real not_a_number() { return __int_as_float(0x7fffffff); }

// A division by a pivot, as products. A subnormal pivot is raised first, since its reciprocal would overflow.
struct Reciprocal {
  Real raise, of_raised;

  static Reciprocal of(Real pivot) {
    constexpr Real kLeastNormal = kIs<float> ? 0x1p-126 : 0x1p-1022;
    const Real raise = -kLeastNormal < pivot && pivot < kLeastNormal ? 0x1p53 : 1;
    return {raise, 1 / (pivot * raise)};
  }

  Real times(Real x) const { return x * raise * of_raised; }
};

// One correction makes a product with the reciprocal as good as a division, if the divisor is well within range.
inline Real ordinary_quotient(Real entry, Real divisor) {
  const Real reciprocal = estimate_reciprocal(divisor), estimate = entry * reciprocal;
  return fma(fma(-estimate, divisor, entry), reciprocal, estimate);
}

// By any divisor. Zero leaves the entries as they are, as a zero pivot does in LAPACK.
template <int kCount> void divide(Real (&entries)[kCount], Real divisor) {
  constexpr Real kMost = kIs<float> ? 0x1p90 : 0x1p900;
  Real quotients[kCount];
  UNROLLED for (int i = 0; i < kCount; ++i) quotients[i] = ordinary_quotient(entries[i], divisor);
  if (__builtin_expect(!(1 / kMost < fabs(divisor) && fabs(divisor) < kMost), false))
    UNROLLED for (int i = 0; i < kCount; ++i) quotients[i] = divisor != 0 ? entries[i] / divisor : entries[i];
  UNROLLED for (int i = 0; i < kCount; ++i) entries[i] = quotients[i];
}

inline float reciprocal_root(float x) { return estimate_rsqrt(x); }

// One step of third order takes the estimate's 20 bits to all 53.
inline double reciprocal_root(double x) {
  const double estimate = estimate_rsqrt(x), error = fma(-x * estimate, estimate, 1.0);
  return fma(estimate * error, fma(0.375, error, 0.5), estimate);
}

// sqrt(x) by one Newton step from 1 / sqrt(x). It is NaN unless x is positive and finite.
inline Real root_from_reciprocal(Real x, Real reciprocal) {
  const Real root = x * reciprocal;
  return fma(fma(-root, root, x), Real(0.5) * reciprocal, root);
}
