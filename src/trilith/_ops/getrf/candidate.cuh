// The search for a pivot.
#include "_kernels/real.cuh"

// Magnitudes go by their bits, so NaN wins and is not lost. As in LAPACK, so does the first of equals.
struct Candidate {
  using Bits = BitsOf<sizeof(Real)>::Type;
  Bits magnitude = 0;
  unsigned position = ~0u;

  void consider(Real entry, unsigned at) {
    consider_bits(reinterpret_cast<const Bits&>(entry) << 1, at);
  }

  void consider_bits(Bits bits, unsigned at) {
    if (bits > magnitude || (bits == magnitude && at < position)) magnitude = bits, position = at;
  }

  Candidate best_in_warp() const {
    const unsigned upper = magnitude >> 8 * sizeof(Bits) - 32;
    Bits most = __reduce_max_sync(kAllLanes, upper);
    if constexpr (kIs<double>)
      most = most << 16 << 16 | __reduce_max_sync(kAllLanes, upper == most ? unsigned(magnitude) : 0);
    return {most, __reduce_min_sync(kAllLanes, magnitude == most ? position : ~0u)};
  }

  // Each group of so many neighbouring lanes gets its own.
  template <int kLanes> Candidate best_in_lanes() const {
    if constexpr (kLanes == kWarp) return best_in_warp();
    Candidate best = *this;
    UNROLLED for (int distance = 1; distance < kLanes; distance *= 2) {
      const Bits bits = from_lane(lane() ^ distance, best.magnitude);
      best.consider_bits(bits, from_lane(lane() ^ distance, best.position));
    }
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
