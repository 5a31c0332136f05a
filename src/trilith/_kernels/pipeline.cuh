// The multistage pipeline in shared memory. A producer warp fills its stages in turn, and consumer warps use each.
#include "_kernels/ptx.cuh"

constexpr int kStages = STAGES;

// A whole warp counts as one.
inline void arrive_as_warp(Mbarrier& barrier) {
  __syncwarp();
  if (lane() == 0) barrier.arrive();
}

// The sign of `Count` changes only how a kernel's addresses are worked out.
template <class Stage, class Count = unsigned> struct Pipeline {
  Stage stages[kStages];
  Mbarrier full[kStages], empty[kStages];

  void init(int consumer_warps, int producer_warps = 1) {
    for (int index = 0; index < kStages; ++index)
      full[index].init(producer_warps), empty[index].init(consumer_warps);
  }

  // For a stage that only wgmma has read. To await that has brought the warp's lanes together.
  void consumer_release_after_wgmma(int index) {
    if (lane() == 0) empty[index].arrive();
  }

  // A warp's place in it.
  struct State {
    Pipeline& pipeline;
    Count index = 0, phase = 0;

    Stage& stage() const { return pipeline.stages[index]; }
    Mbarrier& full() const { return pipeline.full[index]; }

    void producer_acquire() const { pipeline.empty[index].wait(phase - 1); }
    template <class T> void copy(T* to, const T* from, int count) const {
      full().cp_async_bulk(to, from, count * sizeof(T));
    }
    void producer_commit() const { arrive_as_warp(full()); }

    void consumer_wait() const { full().wait(phase); }
    // The second will do for a warp that has not loaded from the stage, or has since stored what it made of its loads.
    void consumer_release() const { fence_proxy_async_shared(), consumer_release_unfenced(); }
    // A warp may stand in for others, which then must not await the stage.
    void consumer_release_unfenced(int warps = 1) const {
      __syncwarp();
      if (lane() < warps) pipeline.empty[index].arrive();
    }

    void advance() {
      if (++index == kStages) index = 0, ++phase;
    }
  };
};
