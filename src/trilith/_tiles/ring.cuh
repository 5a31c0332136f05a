// Shared memory through which packed tiles flow. One warp feeds the ring, and a tile's warps drain it at their own pace.
#include "_tiles/tiles.cuh"

constexpr int kStages = STAGES;
constexpr int kStepSlabs = kTileBlocks * sizeof(Slot) / sizeof(Slab);

// Two rows of blocks of the caller's tile, a step along two rows of packed tiles, or a part of a diagonal tile.
union Stage {
  Slot entries[2][kTileBlocks];
  struct {
    Slab left[kStepSlabs], right[kStepSlabs];
  };
  Slot diagonal[kTileBlocks];
};

struct alignas(16) Ring {
  Stage stages[kStages];
  Barrier filled[kStages], drained[kStages];

  void prepare() {
    for (int stage = 0; stage < kStages; ++stage) filled[stage].prepare(1), drained[stage].prepare(kTileBlocks);
  }
};

// A whole warp counts as one.
inline void arrive_as_warp(Barrier& barrier) {
  __syncwarp();
  if (lane() == 0) barrier.arrive();
}

// A warp's place in the ring. The feeder claims a stage, copies to it and sends it. The others await it and hand it back.
struct Cursor {
  Ring& ring;
  unsigned place = 0, round = 0;

  Stage& stage() const { return ring.stages[place]; }
  void claim() const { ring.drained[place].await_end_of(round - 1); }
  template <class T> void copy(T* to, const T* from, int count) const { ring.filled[place].start_copy(to, from, count * sizeof(T)); }
  void send() const { arrive_as_warp(ring.filled[place]); }
  void send_with_small_copies() const { ring.filled[place].include_small_copies(), send(); }
  void await() const { ring.filled[place].await_end_of(round); }
  void hand_back() const { finish_reading(), hand_back_after_products(); }
  void hand_back_after_products() const { arrive_as_warp(ring.drained[place]); }

  void advance() {
    if (++place == kStages) place = 0, ++round;
  }
};
