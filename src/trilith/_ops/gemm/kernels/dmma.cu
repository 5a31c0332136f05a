// Products on FP64 tensor cores (DMMA). FP32 operands are widened as they leave shared memory.
#include "_ops/gemm/kernels/staging.cuh"
#include "_ops/gemm/kernels/warp_tile.cuh"

// A small tile has too few warps to hide latency, so each slice of a step, 16 deep, gets its own set (sliced-K).
constexpr int kThreads = WARPS * kWarp, kWarps = WARPS / kSlices;

// A warp's share of the tile, in blocks.
constexpr int kAcross = kColumnBlocks > 1 ? 2 : 1, kWarpsAcross = kColumnBlocks / kAcross;
constexpr int kDown = kRowBlocks * kWarpsAcross / kWarps;
using Sums = Fragment[kDown * kAcross];

template <class Stage> struct SharedStorage {
  Stage stages[kCopyStages];
  StagedResults results[kWarps];
#if TILE_DEPTH > 16
  double later_slices[kSlices - 1][sizeof(Sums) / sizeof(double)][kWarps * kWarp];
#endif
};
static_assert(sizeof(SharedStorage<SwizzledStage<1>>) == SHARED_BYTES);

// The first slice gets the others' sums.
template <class Shared> void add_slices(Sums& sums, Shared& shared, int slice) {
  if constexpr (kSlices > 1) {
    const auto with_sums_of = [&](int other, auto visit) {
      auto& later = shared.later_slices[other - 1];
      const int thread = threadIdx.x % (kWarps * kWarp);
      UNROLLED for (int i = 0; i < kDown * kAcross; ++i)
        for_each_entry([&](int r, int c) { visit(sums[i].at[r][c], later[8 * i + 4 * r + c][thread]); });
    };
    if (slice > 0) with_sums_of(slice, [](double own, double& later) { later = own; });
    __syncthreads();
    if (slice > 0) return;
    UNROLLED for (int other = 1; other < kSlices; ++other)
      with_sums_of(other, [](double& own, double later) { own += later; });
  }
}

template <class Stage> void run_tasks(const TiledGemm& arguments) {
  const CudaProblem& problem = arguments.problem;
  const unsigned warp = warp_in_block() % unsigned(kWarps), slice = kSlices > 1 ? warp_in_block() / kWarps : 0;
  const int top = warp / kWarpsAcross * kDown, left = warp % kWarpsAcross * kAcross;
  const WorkTile first(arguments, blockIdx.x);
  const unsigned a_place = Stage::TileOfA::fragment_place(problem, first, top, slice);
  const unsigned b_place = Stage::TileOfB::fragment_place(problem, first, left, slice);
  auto& shared = shared_memory<SharedStorage<Stage>>();
  Stage* stages = shared.stages;
  StepReader<Stage, kThreads> reader(arguments);
  reader.copy_steps(stages, kCopyStages - 1);
  cp_async_wait_group<kCopyStages - 2>(), __syncthreads();

  // Fragments are loaded one row of blocks ahead, also across the barrier, so that tensor cores never wait for them.
  int current = 0, free = kCopyStages - 1;
  Fragment next_a, next_b[kAcross];
  const auto start_step = [&] {
    next_a = stages[current].a.fragment(a_place, 0, 0);
    UNROLLED for (int j = 0; j < kAcross; ++j) next_b[j] = stages[current].b.fragment(b_place, j, 0);
  };

  for (int number = blockIdx.x; number < int(arguments.tasks); number += gridDim.x) {
    const WorkTile task(arguments, number);
    Sums sums = {};
    int steps = task.steps();
    start_step();
#pragma unroll 1
    do {
      reader.advance();
      Fragment b[kAcross];
      UNROLLED for (int j = 0; j < kAcross; ++j) b[j] = next_b[j];
      UNROLLED for (int i = 0; i < kDown; ++i) {
        const Fragment a = next_a;
        if (i + 1 < kDown) next_a = stages[current].a.fragment(a_place, i + 1, 0);
        if (i == 0) reader.copy_a(stages[free]);
        if (i == (kDown - 1) / 2) reader.copy_b(stages[free]);
        if (i + 1 == kDown) {
          cp_async_wait_group<kCopyStages - 2>(), __syncthreads();
          free = current, current = next_stage(current);
          start_step();
        }
        UNROLLED for (int j = 0; j < kAcross; ++j) multiply_add(sums[i * kAcross + j], a.at, b[j].at);
      }
    } while (--steps);

    if (number + gridDim.x >= arguments.tasks) pdl_launch_dependents();
    add_slices(sums, shared, slice);
    if (slice > 0) continue;
    const int row = task.first_row + top * kBlock, column = task.first_column + left * kBlock;
    if (problem.a_triangle) redo_not_finite<kAcross>(sums, problem, task, row, column);
    store_blocks<kAcross>(sums, problem, task, row, column, shared.results[warp]);
  }
  cp_async_wait_all();
}

extern "C" __global__ void __launch_bounds__(kThreads, BLOCKS_PER_SM)
gemm_dmma(const __grid_constant__ TiledGemm arguments) {
  if (is_outside_triangle(arguments)) return;
  pdl_wait();
  if (arguments.has_vectors) run_tasks<SwizzledStage<kVector>>(arguments);
  else run_tasks<SwizzledStage<1>>(arguments);
}
