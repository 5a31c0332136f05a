// The search for a pivot.
#include "_kernels/real.cuh"

// Magnitudes go by their bits, so NaN wins and is not lost. As in LAPACK, so does the first of equals.
struct Candidate {
  using Bits = BitsOf<sizeof(Real)>::Type;
  Bits magnitude = 0;
  unsigned position = ~0u;

  static Candidate of(Real entry, unsigned at) { return {reinterpret_cast<const Bits&>(entry) << 1, at}; }

  void consider(const Candidate& other) {
    if (other.magnitude > magnitude || (other.magnitude == magnitude && other.position < position)) *this = other;
  }

  // Of each lane's own.
  template <int kCount> static Candidate best_in_warp(const Candidate (&own)[kCount]) {
    Bits largest = 0;
    UNROLLED for (const Candidate& each : own) largest = max(largest, each.magnitude);
    const unsigned upper = largest >> 8 * sizeof(Bits) - 32;
    Bits most = __reduce_max_sync(kAllLanes, upper);
    if constexpr (kIs<double>)
      most = most << 16 << 16 | __reduce_max_sync(kAllLanes, upper == most ? unsigned(largest) : 0);
    unsigned first = ~0u;
    UNROLLED for (const Candidate& each : own) first = min(first, each.magnitude == most ? each.position : ~0u);
    return {most, __reduce_min_sync(kAllLanes, first)};
  }

  Candidate best_in_warp() const { return best_in_warp<1>({*this}); }

  // Each group of so many neighbouring lanes gets its own.
  template <int kLanes> Candidate best_in_lanes() const {
    if constexpr (kLanes == kWarp) return best_in_warp();
    Candidate best = *this;
    UNROLLED for (int distance = 1; distance < kLanes; distance *= 2)
      best.consider({from_lane(lane() ^ distance, best.magnitude), from_lane(lane() ^ distance, best.position)});
    return best;
  }

  // `of_warps` is free again after the thread block's next barrier.
  Candidate best_in_block(Candidate (&of_warps)[kWarp]) const {
    const Candidate own = best_in_warp();
    if (lane() == 0) of_warps[threadIdx.x / kWarp] = own;
    __syncthreads();
    return (lane() < blockDim.x / kWarp ? of_warps[lane()] : Candidate{}).best_in_warp();
  }
};
