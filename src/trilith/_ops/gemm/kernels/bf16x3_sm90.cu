// Hopper's FP32 product in one launch. Each entry is split on its way into three BF16 planes, which have FP32's
// exponents and whose sum is exact. The six largest of their nine products are taken.
//
// One warpgroup copies both operands, and another splits b into shared memory. The consumers split their own rows of a
// into registers, and multiply. Little else runs while the tensor core does, so every instruction counts.
#include "_kernels/pipeline.cuh"
#include "_kernels/ptx_sm90.cuh"
#include "_ops/gemm/kernels/staging.cuh"
#include "_ops/gemm/kernels/warp_tile.cuh"

// Entries are raised so far that no plane has a subnormal. A sum that this makes overflow is redone.
constexpr float kRaise = 0x1p23f, kUnit = 1 / kRaise / kRaise;

// FP32 rounds away what is under half the last place of a total. So a long sum starts from zero in each run.
constexpr int kRunSteps = 8;
static_assert(kSlices == 2);

constexpr int kConsumerWarps = kRowBlocks, kWarpgroupWarps = 4;

using Sums = float[kTileColumns / 2];

struct Thirds {
  unsigned pairs[3][2][2];  // by plane, largest first; row of the fragment; and half of the depth
  bool is_long;             // some entry of the block has more than 12 bits

  explicit Thirds(const Fragment& block) {
    unsigned bits = 0;
    UNROLLED for (int r = 0; r < 2; ++r)
      UNROLLED for (int half = 0; half < 2; ++half) {
        float x = block.at[r][2 * half] * kRaise, y = block.at[r][2 * half + 1] * kRaise;
        bits |= __float_as_int(x) | __float_as_int(y);
        UNROLLED for (auto& plane : pairs) {
          unsigned& pair = plane[r][half];
          narrow(reinterpret_cast<Run<BFloat16, 2>&>(pair), x, y);
          x -= __int_as_float(pair << 16), y -= __int_as_float(pair & 0xffff0000);
        }
      }
    is_long = any_lane(bits & 0xfff);
  }
};

using Flags = Run<unsigned, 2>;  // a byte for each block of b

// One slice of b, split.
struct alignas(128) Planes {
  uint4 rows[2 * kColumnBlocks][3][2][8];  // by eight columns; plane, smallest first; and half of the depth
  Flags are_long;

  void store(int block, const Thirds& thirds) {
    UNROLLED for (int plane = 0; plane < 3; ++plane) {
      const auto& p = thirds.pairs[plane];
      uint4& own = rows[2 * block + lane() / 16][2 - plane][lane() / 8 % 2][lane() % 8];
      stmatrix_x4(&own, p[0][0], p[0][1], p[1][0], p[1][1]);
    }
    reinterpret_cast<unsigned char*>(&are_long)[block] = thirds.is_long;
  }
};

using PlanesPipeline = Pipeline<Planes[kSlices]>;

// The pipeline also guards the stages, of which so many more are on their way.
constexpr int kLead = kCopyStages - kStages;

struct SharedStorage {
  PlanesPipeline pipeline;
  ShiftedStage room[kCopyStages];
  StagedResults results[kConsumerWarps];

  template <class Stage> Stage* stages() { return reinterpret_cast<Stage*>(room); }
};
static_assert(sizeof(SharedStorage) == SHARED_BYTES);

// The two producer warpgroups meet when a step has arrived.
inline void meet() { bar_sync<1>(2 * kWarpgroupWarps); }

template <class Stage> void copy_operands(const TiledGemm& arguments, SharedStorage& shared) {
  Stage* stages = shared.stages<Stage>();
  StepReader<Stage, kWarpgroupWarps * kWarp> reader(arguments);
  PlanesPipeline::State state{shared.pipeline};
  int free = kLead;
  reader.copy_steps(stages, kLead);
  for (int number = blockIdx.x; number < int(arguments.tasks); number += gridDim.x)
#pragma unroll 1
    for (int steps = WorkTile(arguments, number).steps(); steps > 0; --steps) {
      cp_async_wait_group<kLead - 1>(), meet();
      state.producer_acquire(), state.producer_commit();  // or consumers could get a whole phase ahead of it
      reader.copy_steps(stages + free, 1);
      state.advance(), free = next_stage(free);
    }
  cp_async_wait_all();
}

template <class Stage> void split_b(const TiledGemm& arguments, SharedStorage& shared, unsigned warp) {
  constexpr int kOwnBlocks = kColumnBlocks / 2;  // every other one, of one slice
  const unsigned first_block = warp / kSlices, slice = warp % kSlices;
  PlanesPipeline::State state{shared.pipeline};
  int current = 0;
  for (int number = blockIdx.x; number < int(arguments.tasks); number += gridDim.x) {
    const WorkTile task(arguments, number);
    const auto place = Stage::TileOfB::fragment_place(arguments.problem, task, first_block, slice);
#pragma unroll 1
    for (int steps = task.steps(); steps > 0; --steps) {
      meet();
      Fragment own[kOwnBlocks];
      auto& b = shared.stages<Stage>()[current].b;
      UNROLLED for (int i = 0; i < kOwnBlocks; ++i) own[i] = b.fragment(place, 2 * i, 0);
      state.producer_acquire();
      UNROLLED for (int i = 0; i < kOwnBlocks; ++i) state.stage()[slice].store(first_block + 2 * i, Thirds(own[i]));
      fence_proxy_async_shared(), state.producer_commit();
      state.advance(), current = next_stage(current);
    }
  }
}

// The tensor core truncates each time it adds, so the large terms go last. The order of one instruction's terms does
// not matter to it, and each instruction here is symmetric in a and b. So a Gram matrix is exactly symmetric.
inline void start_products(Sums& terms, const Thirds& a, WgmmaOperand b, unsigned unknown_zero) {
  constexpr int kQuarter = sizeof(Planes::rows[0][0][0]);
  // Each instruction needs registers of its own. ptxas would make plain copies too late, and then wait after each.
  unsigned whole[2][2][2], mixed[2][2][2][2];  // the second: the largest plane beside another, for half of the depth
  UNROLLED for (int r = 0; r < 2; ++r)
    UNROLLED for (int half = 0; half < 2; ++half) {
      const unsigned large = a.pairs[0][r][half], middle = a.pairs[1][r][half], small = a.pairs[2][r][half];
      whole[0][r][half] = large, whole[1][r][half] = middle;
      mixed[0][half][r][0] = large + unknown_zero, mixed[0][half][r][1] = middle + unknown_zero;
      mixed[1][half][r][0] = large - unknown_zero, mixed[1][half][r][1] = small;
    }
  fence_operand(whole), fence_operand(mixed);
  wgmma_fence();
  wgmma<BFloat16>(terms, whole[1], b + 2 * kQuarter, false);
  UNROLLED for (int plane = 2; plane > 0; --plane)
    UNROLLED for (int half = 0; half < 2; ++half) {
      const WgmmaOperand reversed = (b + (4 - 2 * plane + half) * kQuarter).skipping(2 * plane - 1);
      wgmma<BFloat16>(terms, mixed[plane - 1][half], reversed, true);
    }
  wgmma<BFloat16>(terms, whole[0], b + 4 * kQuarter, true);
  wgmma_commit_group();
}

// Truncation takes 3e-8 to 12e-8 from a slice's sum, as its terms are alike or spread. So nine slices of a run's
// sixteen count 2^-23 more. That is left out where a factor has few bits, since the result may then be exact.
constexpr unsigned kRaisedSlices = 0xab5a;

inline void add_terms(Sums& sums, Sums& terms, Flags b_is_long, bool is_raised) {
  fence_operand(terms);
  UNROLLED for (int block = 0; block < kColumnBlocks; ++block) {
    const unsigned flags = is_raised ? b_is_long.at[block / 4] : 0;
    const float factor = __int_as_float(__byte_perm(flags, __float_as_int(1), 0x7650 + block % 4));
    UNROLLED for (int i = 8 * block; i < 8 * block + 8; ++i) sums[i] = fma(terms[i], factor, sums[i]);
  }
}

template <class Stage> class Mainloop {
 public:
  Mainloop(SharedStorage& shared, unsigned unknown_zero) : shared(shared), unknown_zero(unknown_zero) {}

  template <class Place> void sum(Sums& sums, Place place, int steps) {
    // The earlier runs' total waits in local memory. As registers it would be spilled even if there is one run.
    Run<float, 4> room[kTileColumns / 8], *earlier = room + unknown_zero;
#pragma unroll 1
    for (int step = 0;;) {
      const int end = min(step + kRunSteps, steps);
      UNROLLED for (float& sum : sums) sum = 0;
#pragma unroll 1
      for (unsigned raised = kRaisedSlices; step < end; ++step, raised >>= kSlices) add_step(sums, place, raised);
      if (step > kRunSteps)
        UNROLLED for (int i = 0; i < kTileColumns / 2; ++i) sums[i] += earlier[i / 4].at[i % 4];
      if (step == steps) return;
      UNROLLED for (int i = 0; i < kTileColumns / 2; ++i) earlier[i / 4].at[i % 4] = sums[i];
    }
  }

 private:
  SharedStorage& shared;
  const unsigned unknown_zero;
  const WgmmaOperand first_planes = WgmmaOperand::groups_of(shared.pipeline.stages, sizeof(Planes::rows[0]));
  PlanesPipeline::State state{shared.pipeline};
  int current = 0;

  // A lone warpgroup has both slices under way at once. Two fill each other's gaps, and have no registers for that.
  template <class Place> void add_step(Sums& sums, Place place, unsigned raised) {
    constexpr bool kOverlaps = kConsumerWarps == 4;
    state.consumer_wait();
    auto& a = shared.stages<Stage>()[current].a;
    const WgmmaOperand b = first_planes + state.index * sizeof(state.stage());
    const Fragment later = a.fragment(place, 0, 1);
    const Flags flags[] = {state.stage()[0].are_long, state.stage()[1].are_long};
    Sums terms[kSlices];

    const Thirds first(a.fragment(place, 0, 0));
    start_products(terms[0], first, b, unknown_zero);
    if (!kOverlaps) wgmma_wait_group<0>(), add_terms(sums, terms[0], flags[0], first.is_long && raised & 1);
    const Thirds second(later);
    start_products(terms[1], second, b + sizeof(Planes), unknown_zero);
    if (kOverlaps) wgmma_wait_group<1>(), add_terms(sums, terms[0], flags[0], first.is_long && raised & 1);
    wgmma_wait_group<0>();
    state.pipeline.consumer_release_after_wgmma(state.index), state.advance(), current = next_stage(current);
    add_terms(sums, terms[1], flags[1], second.is_long && raised & 2);
  }
};

template <class Stage> void consume(const TiledGemm& arguments, SharedStorage& shared, int warp) {
  Mainloop<Stage> mainloop(shared, arguments.tasks >> 32);  // zero, which the compiler cannot know
  for (int number = blockIdx.x; number < int(arguments.tasks); number += gridDim.x) {
    Sums sums;
    const WorkTile started(arguments, number);
    mainloop.sum(sums, Stage::TileOfA::fragment_place(arguments.problem, started, warp, 0), started.steps());
    if (number + gridDim.x >= arguments.tasks) pdl_launch_dependents();

    Fragment blocks[kColumnBlocks];
    UNROLLED for (int block = 0; block < kColumnBlocks; ++block)
      for_each_entry([&](int r, int c) {
        blocks[block].at[r][c] = sums[8 * block + c / 2 * 4 + 2 * r + c % 2] * kUnit;
      });
    const WorkTile task(arguments, number);
    const int top = task.first_row + warp * kBlock;
    redo_not_finite<kColumnBlocks>(blocks, arguments.problem, task, top, task.first_column);
    store_blocks<kColumnBlocks>(blocks, arguments.problem, task, top, task.first_column, shared.results[warp]);
  }
}

template <class Stage> void run_role(const TiledGemm& arguments, SharedStorage& shared) {
  const int warp = warp_in_block();
  if (warp < kConsumerWarps) {
    setmaxnreg_inc<kConsumerWarps == 4 ? 232 : 200>();
    consume<Stage>(arguments, shared, warp);
  } else {
    setmaxnreg_dec<kConsumerWarps == 4 ? 128 : 56>();
    if (warp < kConsumerWarps + kWarpgroupWarps) split_b<Stage>(arguments, shared, warp - kConsumerWarps);
    else copy_operands<Stage>(arguments, shared);
  }
}

extern "C" __global__ void __launch_bounds__((kConsumerWarps + 2 * kWarpgroupWarps) * kWarp, 1)
gemm_bf16x3(const __grid_constant__ TiledGemm arguments) {
  SharedStorage& shared = shared_memory<SharedStorage>();
  if (is_outside_triangle(arguments)) return;
  if (threadIdx.x == 0) shared.pipeline.init(kConsumerWarps, 2 * kWarpgroupWarps);
  __syncthreads();
  pdl_wait();
  if (arguments.has_vectors) run_role<SwizzledStage<kVector>>(arguments, shared);
  else run_role<ShiftedStage>(arguments, shared);
}
