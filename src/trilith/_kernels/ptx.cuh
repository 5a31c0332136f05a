// All inline PTX for sm_80 and later, and a warp's basics. Functions are device functions unless marked as kernels.
// The tests compile the kernels for the CPU against their own version of the PTX.

// Neighbouring entries, which one instruction can move.
template <class T, int kCount> struct alignas(kCount * sizeof(T) < 16 ? kCount * sizeof(T) : 16) Run { T at[kCount]; };

template <class, class> constexpr bool kIsSame = false;
template <class T> constexpr bool kIsSame<T, T> = true;

struct Half { unsigned short bits; };
struct BFloat16 { unsigned short bits; };
struct E4M3 { unsigned char bits; };
struct E5M2 { unsigned char bits; };

#ifdef __CUDACC__

#if __CUDA_ARCH__ >= 900
#define SINCE_HOPPER(statement) statement
#else
#define SINCE_HOPPER(statement)
#endif

// On sm_120 the cluster's form of a bulk copy is a slow call into the driver. Hopper's compilers may lack the other.
#if __CUDA_ARCH__ >= 1000
#define COPY_SCOPE "cta"
#else
#define COPY_SCOPE "cluster"
#endif

inline unsigned shared_address(const void* at) { return __cvta_generic_to_shared(at); }

// The thread block's shared memory, whose size the launch sets.
template <class T> T& shared_memory() {
  extern __shared__ __align__(1024) uint4 dynamic_shared[];
  return *reinterpret_cast<T*>(dynamic_shared);
}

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

// Rounds two numbers to nearest. FP8, which needs sm_89, saturates, and keeps NaN.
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

// Rounds (x, y) to a pair of FP16 values, and 2^11 times what that leaves over to a second pair.
inline void split_pair(float x, float y, unsigned& high, unsigned& low) {
  asm("{ .reg .f16 a, b; .reg .f32 p, q;"
      "  cvt.rn.f16x2.f32 %0, %3, %2;  mov.b32 {a, b}, %0;"
      "  cvt.f32.f16 p, a;  sub.rn.f32 p, %2, p;  mul.rn.f32 p, p, 0f45000000;"
      "  cvt.f32.f16 q, b;  sub.rn.f32 q, %3, q;  mul.rn.f32 q, q, 0f45000000;"
      "  cvt.rn.f16x2.f32 %1, q, p; }"
      : "=&r"(high), "=r"(low)
      : "f"(x), "f"(y));
}

// A pair of FP16 values, over 2^11.
inline unsigned shrink_pair(unsigned pair) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x10001000));
  return pair;
}

inline void widen_pair(unsigned pair, float& x, float& y) {
  asm("{ .reg .f16 a, b;  mov.b32 {a, b}, %2;  cvt.f32.f16 %0, a;  cvt.f32.f16 %1, b; }"
      : "=f"(x), "=f"(y) : "r"(pair));
}

// Loads a word for each lane from each of four 8x8 quarters of FP16 blocks in shared memory.
// Lanes 8i to 8i + 7 pass the addresses of the i-th one's rows.
inline void ldmatrix_x4(unsigned& first, unsigned& second, unsigned& third, unsigned& fourth, const unsigned* own) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(first), "=r"(second), "=r"(third), "=r"(fourth)
               : "r"(shared_address(own))
               : "memory");
}

// These products are c (16x8) += a * b^T across a warp, for a depth of 16. Lane 4g + q brings the q-th
// quarter of a's rows g (`top`) and g + 8 (`bottom`) and of b's row g. It holds columns 2q and 2q + 1
// of c's rows g (c0, c1) and g + 8 (c2, c3).
#define MMA_OF_PAIRS(types)                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types ".f32"                        \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"           \
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)                                     \
      : "r"(top[0]), "r"(bottom[0]), "r"(top[1]), "r"(bottom[1]), "r"(b[0]), "r"(b[1]))

template <class Entry = Half>
void mma(float& c0, float& c1, float& c2, float& c3,
         const unsigned (&top)[2], const unsigned (&bottom)[2], const unsigned (&b)[2]) {
  static_assert(kIsSame<Entry, Half> || kIsSame<Entry, BFloat16>);
  if constexpr (kIsSame<Entry, Half>) MMA_OF_PAIRS("f16.f16");
  else MMA_OF_PAIRS("bf16.bf16");
}

// In TF32, which ignores a float's last 13 bits, the depth is 8.
inline void mma(float& c0, float& c1, float& c2, float& c3,
                const float (&top)[2], const float (&bottom)[2], const float (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
      : "r"(__float_as_int(top[0])), "r"(__float_as_int(bottom[0])), "r"(__float_as_int(top[1])),
        "r"(__float_as_int(bottom[1])), "r"(__float_as_int(b[0])), "r"(__float_as_int(b[1])));
}

// DEEP_DMMA takes the whole depth in one instruction. That is quicker only where warps hide each other's latency.
inline void mma(double& c0, double& c1, double& c2, double& c3,
                const double (&top)[4], const double (&bottom)[4], const double (&b)[4]) {
#if __CUDA_ARCH__ >= 900 && DEEP_DMMA
  asm("mma.sync.aligned.m16n8k16.row.col.f64.f64.f64.f64"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7, %8, %9, %10, %11}, {%12, %13, %14, %15}, {%0, %1, %2, %3};"
      : "+d"(c0), "+d"(c1), "+d"(c2), "+d"(c3)
      : "d"(top[0]), "d"(bottom[0]), "d"(top[1]), "d"(bottom[1]), "d"(top[2]), "d"(bottom[2]), "d"(top[3]),
        "d"(bottom[3]), "d"(b[0]), "d"(b[1]), "d"(b[2]), "d"(b[3]));
#else
#pragma unroll
  for (int k = 0; k < 4; ++k) {
#if __CUDA_ARCH__ >= 900
    asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
#else
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%4}, {%6}, {%0, %1};"
        "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%2, %3}, {%5}, {%6}, {%2, %3};"
#endif
        : "+d"(c0), "+d"(c1), "+d"(c2), "+d"(c3)
        : "d"(top[k]), "d"(bottom[k]), "d"(b[k]));
  }
#endif
}

// 1 / x within a unit in the last place. A subnormal counts as zero, and so does such a result.
inline float estimate_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The instruction's 20 bits are tripled by one step.
inline double estimate_reciprocal(double x) {
  double estimate;
  asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(estimate) : "d"(x));
  const double error = fma(-x, estimate, 1.0);
  return fma(estimate, fma(error, error, error), estimate);
}

// 1 / sqrt(x) to about 22 bits in FP32, and 20 in FP64. A subnormal x counts as zero.
inline float estimate_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline double estimate_rsqrt(double x) {
  asm("rsqrt.approx.ftz.f64 %0, %0;" : "+d"(x));
  return x;
}

// A named barrier among some warps of a thread block, which all name the same count. Barrier 0 is __syncthreads.
// Its number is kBarrier + offset. Unless that is a constant, the thread block reserves all 16. A warp's lanes must
// reach it together.
template <int kBarrier> void bar_sync(int warps, int offset = 0) {
  __syncwarp();
  asm volatile("bar.sync %0, %1;" ::"r"(kBarrier + offset), "r"(warps * 32) : "memory");
}

template <int kBarrier> void bar_arrive(int warps, int offset = 0) {
  __syncwarp();
  asm volatile("bar.arrive %0, %1;" ::"r"(kBarrier + offset), "r"(warps * 32) : "memory");
}

inline int load_acquire(const int* address) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

inline void store_release(int* address, int value) {
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

// One word, in global or shared memory, that others may touch at the same time. Nothing else is ordered with it.
template <class T> T load_relaxed(const T* address) {
  T value;
  if constexpr (sizeof(T) == 8) asm volatile("ld.relaxed.gpu.b64 %0, [%1];" : "=l"(value) : "l"(address));
  else asm volatile("ld.relaxed.gpu.b32 %0, [%1];" : "=r"(value) : "l"(address));
  return value;
}

template <class T> void store_relaxed(T* address, T value) {
  if constexpr (sizeof(T) == 8) asm volatile("st.relaxed.gpu.b64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
  else asm volatile("st.relaxed.gpu.b32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

inline void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// This thread starts to copy 4, 8 or 16 bytes from global to shared memory, which is undefined until it awaits them.
template <class T> void cp_async(void* to, const T* from) {
  if constexpr (sizeof(T) == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;"
                 ::"r"(shared_address(to)), "l"(from), "n"(sizeof(T)) : "memory");
}

// The same, or else zeros, for which `from` may be any address.
template <class T> void cp_async_or_zero(void* to, const T* from, bool is_read) {
#define CP_ASYNC_OR_ZERO(level)                                             \
  asm volatile("{ .reg .pred skips; setp.eq.b32 skips, %3, 0;"              \
               "  cp.async." level ".shared.global [%0], [%1], %2, skips; }" \
               ::"r"(shared_address(to)), "l"(from), "n"(sizeof(T)), "r"(int(is_read)) : "memory")
  if constexpr (sizeof(T) == 16) CP_ASYNC_OR_ZERO("cg");
  else CP_ASYNC_OR_ZERO("ca");
}

// Only so many first bytes are read, and the others are zeros.
inline void cp_async_bytes(void* to, const uint4* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes) : "memory");
}

inline void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The first closes a group of cp.async, which may be empty. The second awaits all but the newest kGroups.
inline void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kGroups> void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroups) : "memory");
}

// A barrier among all threads of a cluster, which also orders their accesses to global memory.
inline void cluster_sync() {
  __syncwarp();
  SINCE_HOPPER(asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory"));
}

// An mbarrier in shared memory. A phase ends once so many threads, and all copies started for it, have arrived.
struct Mbarrier {
  unsigned long long state;

  void init(int threads) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(threads) : "memory");
    SINCE_HOPPER(asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"));
  }
  void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }

  // Only a phase's lowest bit counts, so phase -1 has ended at the start.
  bool test_wait(int phase) {
    int ended;
    asm volatile("{ .reg .pred ended; mbarrier.test_wait.parity.shared.b64 ended, [%1], %2; selp.b32 %0, 1, 0, ended; }"
                 : "=r"(ended) : "r"(shared_address(this)), "r"(phase & 1) : "memory");
    return ended;
  }

#if __CUDA_ARCH__ >= 900
  void wait(int phase) {
    asm volatile("{ .reg .pred ended; again: mbarrier.try_wait.parity.shared.b64 ended, [%0], %1; @!ended bra again; }"
                 ::"r"(shared_address(this)), "r"(phase & 1) : "memory");
  }

  // The same, where other thread blocks of the cluster store.
  void wait_for_cluster(int phase) {
    asm volatile("{ .reg .pred ended; again: mbarrier.try_wait.parity.acquire.cluster.shared.b64 ended, [%0], %1;"
                 "  @!ended bra again; }" ::"r"(shared_address(this)), "r"(phase & 1) : "memory");
  }

  // Arrives, and makes the phase wait for so many bytes of tiles from TMA.
  void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                 ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }

  // Stores a word in the shared memory of one of the cluster's thread blocks. Its bytes arrive at that one's barrier.
  void st_async(int rank, uint4* to, uint4 word) {
    asm volatile("{ .reg .b32 to, bar; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 bar, %1, %2;"
                 "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, [bar]; }"
                 ::"r"(shared_address(to)), "r"(shared_address(this)), "r"(rank),
                   "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w) : "memory");
  }

  // A whole warp starts to copy 16-byte words from global to shared memory, before the phase's last arrival.
  void cp_async_bulk(void* to, const void* from, int bytes) {
    asm volatile("{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff;"
                 "  @chosen mbarrier.expect_tx.shared.b64 [%3], %2;"
                 "  @chosen cp.async.bulk.shared::" COPY_SCOPE ".global.mbarrier::complete_tx::bytes"
                 "  [%0], [%1], %2, [%3]; }"
                 ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(this)) : "memory");
  }
#else
  void wait(int phase) {
    while (!test_wait(phase)) continue;
  }

  void cp_async_bulk(void* to, const void* from, int bytes) {
#pragma unroll 4
    for (int word = threadIdx.x % 32; word < bytes / sizeof(uint4); word += 32)
      cp_async(static_cast<uint4*>(to) + word, static_cast<const uint4*>(from) + word);
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
#endif
};

// Makes what this thread has seen in global memory visible to the copies that it starts from now on.
inline void fence_proxy_async_global() { SINCE_HOPPER(asm volatile("fence.proxy.async.global;" ::: "memory")); }

// Orders this thread's loads and stores in shared memory before TMA's and wgmma's own accesses. Without it, loads can
// still be queued when a later arrival at an mbarrier is seen, and TMA would overtake them.
inline void fence_proxy_async_shared() { SINCE_HOPPER(asm volatile("fence.proxy.async.shared::cta;" ::: "memory")); }

// Programmatic dependent launch (PDL). A kernel waits before it touches memory, and lets the next one start.
inline void pdl_wait() { SINCE_HOPPER(asm volatile("griddepcontrol.wait;" ::: "memory")); }
inline void pdl_launch_dependents() { SINCE_HOPPER(asm volatile("griddepcontrol.launch_dependents;")); }

#endif

using Index = long long;

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = ~0u;

// For loops over registers, which only a constant can index.
#define UNROLLED _Pragma("unroll")

inline int lane() { return threadIdx.x % kWarp; }

template <class T> T from_lane(int source, T value) { return __shfl_sync(kAllLanes, value, source); }

inline bool any_lane(bool holds) { return !__all_sync(kAllLanes, !holds); }

// Shows the compiler that all lanes have this value, so that a branch on it never divides a warp.
inline int uniform(int value) { return from_lane(0, value); }

inline int warp_in_block() { return uniform(threadIdx.x / kWarp); }

inline int divide_up(int count, int size) { return (count + size - 1) / size; }
