// All inline PTX, for sm_80 and later. Functions are device functions unless marked as kernels.
// The tests compile the kernels for the CPU against their own version of this file.
#ifdef __CUDACC__

// The thread block's shared memory, whose size the launch sets.
template <class T> T& shared_memory() {
  extern __shared__ __align__(1024) uint4 dynamic_shared[];
  return *reinterpret_cast<T*>(dynamic_shared);
}

// Rounds (x, y) to a pair of FP16 values, and what that leaves over to a second pair.
inline void split_pair(float x, float y, unsigned& high, unsigned& low) {
  asm("{ .reg .f16 a, b; .reg .f32 p, q;"
      "  cvt.rn.f16x2.f32 %0, %3, %2;  mov.b32 {a, b}, %0;"
      "  cvt.f32.f16 p, a;  sub.f32 p, %2, p;"
      "  cvt.f32.f16 q, b;  sub.f32 q, %3, q;"
      "  cvt.rn.f16x2.f32 %1, q, p; }"
      : "=&r"(high), "=r"(low)
      : "f"(x), "f"(y));
}

// Loads a word for each lane from each of four runs of 32 words in shared memory.
// Lanes 8i to 8i + 7 pass the i-th run's address.
inline void load_four_runs(unsigned& first, unsigned& second, unsigned& third, unsigned& fourth, const unsigned* run) {
  const unsigned shared_address = __cvta_generic_to_shared(run + threadIdx.x % 8 * 4);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(first), "=r"(second), "=r"(third), "=r"(fourth)
               : "r"(shared_address)
               : "memory");
}

// Both products are c (16x8) += a (16x16) * b (8x16)^T across a warp. Lane 4g + q brings the q-th
// quarter of a's rows g (`top`) and g + 8 (`bottom`) and of b's row g. It holds columns 2q and 2q + 1
// of c's rows g (c0, c1) and g + 8 (c2, c3).
inline void mma(float& c0, float& c1, float& c2, float& c3,
                const unsigned (&top)[2], const unsigned (&bottom)[2], const unsigned (&b)[2]) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
      : "r"(top[0]), "r"(bottom[0]), "r"(top[1]), "r"(bottom[1]), "r"(b[0]), "r"(b[1]));
}

inline void mma(double& c0, double& c1, double& c2, double& c3,
                const double (&top)[4], const double (&bottom)[4], const double (&b)[4]) {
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
}

// 1 / sqrt(x) to about 22 bits, in either type. A subnormal x counts as zero.
inline float estimate_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline double estimate_rsqrt(double x) {
  asm("rsqrt.approx.ftz.f64 %0, %0;" : "+d"(x));
  return x;
}

// A barrier among some warps of a thread block, which all name the same count. Barrier 0 is __syncthreads.
inline void arrive_and_wait(int barrier, int warps) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(warps * 32) : "memory");
}

inline void arrive(int barrier, int warps) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(warps * 32) : "memory");
}

inline int load_acquire(const int* address) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

inline void store_release(int* address, int value) {
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

// Global to shared memory. `to` is undefined until this thread has waited for the copy's group.
inline void copy_async(uint4* to, const uint4* from) {
  const unsigned shared_address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address), "l"(from) : "memory");
}

inline void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's closed groups but the newest kPending.
template <int kPending> void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

#endif
