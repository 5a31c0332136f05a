// The inline PTX that only sm_90a has. As with ptx.cuh, the tests have their own version.
#include "_kernels/ptx.cuh"

// One step along the depth of one row of an operand.
using Line = Run<unsigned char, 128>;
constexpr int kGroupLines = 8;  // swizzled together, and read together by the tensor core

#ifdef __CUDACC__

// The opposite of ldmatrix_x4.
inline void stmatrix_x4(uint4* own, unsigned first, unsigned second, unsigned third, unsigned fourth) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(shared_address(own)), "r"(first), "r"(second), "r"(third), "r"(fourth) : "memory");
}

// A whole warpgroup, four warps, changes how many registers each of its threads has.
template <int kCount> void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount)); }
template <int kCount> void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount)); }

// What TMA knows of an array of three dimensions, and the size of its tiles.
struct alignas(64) TensorMap {
  unsigned long long encoded[16];

  void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

  // Starts to copy a tile, with zeros beyond the edges. Its bytes arrive at `barrier`. `to` is aligned to 8 lines.
  void tma_load(Line* to, int outer, int middle, int inner, Mbarrier& barrier) const {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];"
                 ::"r"(shared_address(to)), "l"(this), "r"(inner), "r"(middle), "r"(outer),
                   "r"(shared_address(&barrier))
                 : "memory");
  }
};

// Where a warpgroup's product finds an operand: in groups of eight rows that start `group_bytes` apart. A group is
// either lines that TMA wrote, or two 8x8 quarters of an FP16 block.
inline unsigned long long descriptor_of(const void* first, int group_bytes, bool is_lines) {
  constexpr unsigned long long kUnit = 16, kQuarterBytes = 128, kSwizzled = 1ull << 62;
  const unsigned start = shared_address(first) / kUnit % (1 << 14);
  const auto inside_group = is_lines ? kSwizzled | 1 << 16 : kQuarterBytes / kUnit << 16;
  return inside_group | group_bytes / kUnit << 32 | start;
}

// A group of wgmmas starts between these two, and is then awaited as one.
inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void wgmma_commit_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// A warpgroup starts sums (+)= left * right^T, over 32 bytes of 64 rows on the left and 2 kSums on the right.
// Lane 4g + q of warp w holds, as sums[4j + 2h + e], left row g of group 2w + h times right row 8j + 2q + e.
// The instruction names every register, so its text comes from WGMMA_* defines.
template <int kSums>
void wgmma_mma_async(float (&sums)[kSums], unsigned long long left, unsigned long long right, int accumulates) {
  asm volatile("{ .reg .pred keeps; setp.ne.b32 keeps, %2, 0;"
               "  wgmma.mma_async.sync.aligned." WGMMA_FORM " {" WGMMA_NAMES "}, %0, %1, keeps, " WGMMA_FLAGS "; }"
               : "+l"(left), "+l"(right), "+r"(accumulates), WGMMA_SUMS);
}

// The product of whole lines. The left groups start `left_spacing` lines apart.
template <class Left, class Right, int kSums>
void wgmma(float (&sums)[kSums], const Line* left, int left_spacing, const Line* right, bool accumulates) {
  wgmma_fence();
  UNROLLED for (int quarter = 0; quarter < 4; ++quarter) {
    const auto lefts = descriptor_of(left, left_spacing * sizeof(Line), true) + 2 * quarter;
    const auto rights = descriptor_of(right, kGroupLines * sizeof(Line), true) + 2 * quarter;
    wgmma_mma_async(sums, lefts, rights, accumulates || quarter > 0);
  }
  wgmma_commit_group();
}

// 16 columns of 16-bit blocks in shared memory, as an operand.
struct WgmmaOperand {
  unsigned long long descriptor;

  static WgmmaOperand groups_of(const void* first, int group_bytes) {
    // The shuffle hides where it comes from, or the compiler would work it out again before every product.
    const auto descriptor = descriptor_of(first, group_bytes, false);
    return {descriptor >> 32 << 32 | __shfl_sync(~0u, unsigned(descriptor), 0)};
  }
  WgmmaOperand operator+(unsigned bytes) const { return {descriptor >> 32 << 32 | unsigned(descriptor) + bytes / 16}; }

  // The same, if so many other quarters lie between a group's two.
  WgmmaOperand skipping(unsigned quarters) const { return *this + (quarters * 128 << 16); }
};

template <int kSums> void wgmma(float (&sums)[kSums], WgmmaOperand left, WgmmaOperand right, bool accumulates) {
  wgmma_mma_async(sums, left.descriptor, right.descriptor, accumulates);
}

// The same, with the left operand in registers as `mma` takes it. They must not change until it is awaited.
#define WGMMA_FROM_REGISTERS(form, flags, left_0, left_1, left_2, left_3)                                        \
  unsigned first = left_0, keeps = accumulates;                                                                  \
  asm volatile("{ .reg .pred keeps; setp.ne.b32 keeps, %1, 0;  wgmma.mma_async.sync.aligned." form               \
               " {" WGMMA_NAMES "}, {%2, " WGMMA_LATER_NAMES "}, %0, keeps, " flags "; }"                        \
               : "+l"(right.descriptor), "+r"(keeps), "+r"(first), WGMMA_SUMS                                    \
               : "r"(left_1), "r"(left_2), "r"(left_3))

template <class Entry = Half, int kSums>
void wgmma(float (&sums)[kSums], const unsigned (&left)[2][2], WgmmaOperand right, bool accumulates) {
  WGMMA_FROM_REGISTERS(WGMMA_FORM, "1, 1, 0", left[0][0], left[1][0], left[0][1], left[1][1]);
}

// In TF32 a quarter is 8 rows of 4 entries. It has the first of each lane's two entries, or the second.
template <int kSums>
void wgmma(float (&sums)[kSums], const float (&left)[2][2], WgmmaOperand right, bool accumulates) {
  WGMMA_FROM_REGISTERS("m64n128k8.f32.tf32.tf32", "1, 1", __float_as_int(left[0][0]), __float_as_int(left[1][0]),
                       __float_as_int(left[0][1]), __float_as_int(left[1][1]));
}

// Waits for all of this warp's products but the newest kPending.
template <int kPending> void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving the making or use of values across this point.
inline void fence_operand(long long& value) { asm volatile("" : "+l"(value)); }
inline void fence_operand(unsigned& value) { asm volatile("" : "+r"(value)::"memory"); }
inline void fence_operand(float& value) { asm volatile("" : "+f"(value)::"memory"); }
template <class T, int kCount> void fence_operand(T (&values)[kCount]) {
  UNROLLED for (T& value : values) fence_operand(value);
}

#endif
