// The inline PTX that only sm_90a has. As with primitives.cuh, the tests have their own version.
#include "_runtime/primitives.cuh"

// Neighbouring entries, which one instruction can move.
template <class T, int kCount> struct alignas(kCount * sizeof(T) < 16 ? kCount * sizeof(T) : 16) Run { T at[kCount]; };

// One step along the depth of one row of an operand.
using Line = Run<unsigned char, 128>;
constexpr int kGroupLines = 8;  // swizzled together, and read together by the tensor core

struct Half { unsigned short bits; };
struct BFloat16 { unsigned short bits; };
struct E4M3 { unsigned char bits; };
struct E5M2 { unsigned char bits; };

#ifdef __CUDACC__

template <class T> T* aligned_as(void* address) { return static_cast<T*>(address); }

inline float widen(BFloat16 x) { return __int_as_float(x.bits << 16); }

inline float widen(Half x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

inline float widen(E5M2 x) { return widen(Half{static_cast<unsigned short>(x.bits << 8)}); }

inline float widen(E4M3 x) {
  unsigned pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<unsigned short>(x.bits)));
  return widen(Half{static_cast<unsigned short>(pair)});
}

// Rounds two numbers to nearest. FP8 saturates, and keeps NaN.
inline void narrow(Run<Half, 2>& to, float x, float y) {
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(reinterpret_cast<unsigned&>(to)) : "f"(x), "f"(y));
}
inline void narrow(Run<BFloat16, 2>& to, float x, float y) {
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(reinterpret_cast<unsigned&>(to)) : "f"(x), "f"(y));
}
inline void narrow(Run<E4M3, 2>& to, float x, float y) {
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(reinterpret_cast<unsigned short&>(to)) : "f"(x), "f"(y));
}
inline void narrow(Run<E5M2, 2>& to, float x, float y) {
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(reinterpret_cast<unsigned short&>(to)) : "f"(x), "f"(y));
}

// Within two units in the last place.
inline float quotient(float x, float y) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

// A kernel that is launched early calls the first before it touches memory. The second lets the next one start.
inline void await_earlier_work() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
inline void invite_later_work() { asm volatile("griddepcontrol.launch_dependents;"); }

// A whole warpgroup, four warps, changes how many registers each of its threads has.
template <int kCount> void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount)); }
template <int kCount> void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount)); }

inline unsigned shared_address(const void* at) { return __cvta_generic_to_shared(at); }

// A barrier in shared memory. A round ends once so many threads, and the bytes that they announced, have arrived.
struct Barrier {
  unsigned long long state;

  void prepare(int threads) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(threads) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
  void arrive_announcing(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  // Only a round's lowest bit counts, so round -1 has ended at the start.
  void await_end_of(int round) {
    asm volatile("{ .reg .pred ended; again: mbarrier.try_wait.parity.shared.b64 ended, [%0], %1; @!ended bra again; }"
                 ::"r"(shared_address(this)), "r"(round & 1) : "memory");
  }
};

// What the copy engine knows of an array of three dimensions, and the size of its tiles.
struct alignas(64) TileMap {
  unsigned long long encoded[16];

  void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

  // Starts to copy a tile, with zeros beyond the edges. Its bytes arrive at the barrier. `to` is aligned to eight lines.
  void copy(Line* to, int outer, int middle, int inner, Barrier& barrier) const {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];"
                 ::"r"(shared_address(to)), "l"(this), "r"(inner), "r"(middle), "r"(outer), "r"(shared_address(&barrier))
                 : "memory");
  }
};

// Lines that the copy engine wrote, in groups of eight that start `spacing` lines apart.
inline unsigned long long descriptor_of(const Line* first, int spacing) {
  constexpr unsigned kUnit = 16;
  constexpr unsigned long long kSwizzledLines = 1ull << 62, kUnusedInnerStride = 1 << 16;
  const unsigned start = shared_address(first) / kUnit % (1 << 14);
  return kSwizzledLines | ((spacing * sizeof(Line) / kUnit) << 32) | kUnusedInnerStride | start;
}

// A warpgroup starts sums (+)= left * right^T, for 64 lines on the left, in groups `left_spacing` apart, and
// 2 kSums on the right. Lane 4g + q of warp w holds, as sums[4j + 2h + e], left line g of group 2w + h times right
// line 8j + 2q + e. The instruction names every register, so its text comes from WGMMA_* defines.
template <class Left, class Right, int kSums>
void start_product(float (&sums)[kSums], const Line* left, int left_spacing, const Line* right, bool accumulates) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    auto lefts = descriptor_of(left, left_spacing) + 2 * quarter, rights = descriptor_of(right, kGroupLines) + 2 * quarter;
    int keeps = accumulates || quarter > 0;
    asm volatile("{ .reg .pred keeps; setp.ne.b32 keeps, %2, 0;"
                 "  wgmma.mma_async.sync.aligned." WGMMA_FORM " {" WGMMA_NAMES "}, %0, %1, keeps, " WGMMA_FLAGS "; }"
                 : "+l"(lefts), "+l"(rights), "+r"(keeps), WGMMA_SUMS);
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all of this warp's products but the newest kPending.
template <int kPending> void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving the making or use of values across this point.
inline void pin(long long& value) { asm volatile("" : "+l"(value)); }
template <int kSums> void pin(float (&sums)[kSums]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

#endif
