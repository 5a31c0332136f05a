// The element type of this compilation, and small things that every kernel needs.
#include "_runtime/primitives.cuh"

#if REAL_BITS == 64
using Real = double;
#else
using Real = float;
#endif
using Index = long long;

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = ~0u;

// Neighbours in memory, moved by as few instructions as their size allows.
template <int kCount> struct alignas(kCount * sizeof(Real) < 16 ? kCount * sizeof(Real) : 16) Vector {
  Real at[kCount];
};

// For loops over registers, which only a constant can index.
#define UNROLLED _Pragma("unroll")

inline int lane() { return threadIdx.x % kWarp; }

inline Real from_lane(int source, Real value) { return __shfl_sync(kAllLanes, value, source); }

// Shows the compiler that all lanes have this value, so that a branch on it never divides a warp.
inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

inline int warp_in_block() { return uniform(threadIdx.x / kWarp); }

inline int divide_up(int count, int size) { return (count + size - 1) / size; }

// sqrt(x) by one Newton step from 1 / sqrt(x). It is NaN unless x is positive and finite.
inline Real root_from_reciprocal(Real x, Real reciprocal) {
  const Real root = x * reciprocal;
  return fma(fma(-root, root, x), Real(0.5) * reciprocal, root);
}
