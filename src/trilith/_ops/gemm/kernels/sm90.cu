// Hopper's warp-specialised, persistent GEMM of 8- or 16-bit operands. One producer thread fills a pipeline by TMA.
// Two consumer warpgroups run wgmma on it, each at its own pace: one adds or stores while the other multiplies.
//
// The tensor core computes the tile's transpose. Its free side is then the rows, which may be any multiple of 8.
#include "_kernels/pipeline.cuh"
#include "_kernels/ptx_sm90.cuh"
#include "_ops/gemm/kernels/epilogue.cuh"

constexpr bool kIsGated = IS_GATED;  // then gates and ups take turns, and each pair gives one result
constexpr int kRunSums = 4, kRunResults = kIsGated ? 2 : 4;

// A thread's four columns of the product, and the terms that all their rows share: all but row_scale and addend.
class EpilogueColumns {
  const CudaEpilogue& epilogue;
  const int first_result, results;
  const float alpha = epilogue.alpha.at(0, 0), beta = epilogue.beta.at(0, 0), out_scale = epilogue.out_scale.at(0, 0);
  float column_scales[kRunSums], biases[kRunSums], gates[kRunResults];

 public:
  struct RowTerms {
    float scale;
    Run<ADDEND::Entry, kRunResults> addends;
  };

  EpilogueColumns(const CudaEpilogue& epilogue, int first, int columns)
      : epilogue(epilogue), first_result(kIsGated ? first / 2 : first), results(kIsGated ? columns / 2 : columns) {
    for (int i = 0; i < kRunSums; ++i) {
      const int turn = min(first + i, columns - 1), column = kIsGated ? turn / 2 + turn % 2 * results : turn;
      column_scales[i] = epilogue.column_scale.at(0, column), biases[i] = epilogue.bias.at(0, column);
    }
    for (int i = 0; i < kRunResults; ++i) gates[i] = epilogue.gate.at(0, min(first_result + i, results - 1));
  }

  RowTerms fetch(int row) const {
    return {epilogue.row_scale.at(row, 0), epilogue.addend.load<kRunResults>(row, first_result, results)};
  }

  void finish(Index row, bool is_owned, Run<float, kRunSums> sums, const RowTerms& terms) const {
    for (int i = 0; i < kRunSums; ++i)
      sums.at[i] = scaled_and_biased(sums.at[i], alpha, terms.scale, column_scales[i], biases[i]);
    Run<float, kRunResults> values;
    for (int i = 0; i < kRunResults; ++i) {
      const float value = kIsGated ? activated(sums.at[2 * i]) * sums.at[2 * i + 1] : activated(sums.at[i]);
      values.at[i] = gated_and_added(value, gates[i], alpha, beta, widen(terms.addends.at[i]), out_scale);
    }
    store(row, is_owned ? results : 0, values);
  }

 private:
  void store(Index row, int columns, Run<float, kRunResults> values) const {
    const OUT& out = epilogue.out;
    Index offset = out.offset_of(row, first_result);
    fence_operand(values.at), fence_operand(offset);  // what is left to the branch is so short that rows can overlap
    Run<Run<OUT::Entry, 2>, kRunResults / 2> pairs;
    for (int i = 0; i < kRunResults / 2; ++i) narrow(pairs.at[i], values.at[2 * i], values.at[2 * i + 1]);
    if constexpr (OUT::kIsDense) {
      if (first_result < columns) *aligned_as<decltype(pairs)>(out.data + offset) = pairs;
    } else {
      for (int i = 0; i < kRunResults; ++i)
        if (first_result + i < columns) out.data[offset + i * out.column_stride] = pairs.at[i / 2].at[i % 2];
    }
  }
};

constexpr int kRows = TILE_ROWS, kColumns = TILE_COLUMNS;
constexpr int kStep = sizeof(Line) / sizeof(A_ENTRY), kBandTiles = 8;
constexpr int kInterleave = INTERLEAVE;  // with 2, b's lines come in turn from its two halves

constexpr int kWarpgroup = 128, kConsumerWarps = 8;
constexpr int kWarpColumns = kColumns / kConsumerWarps;
constexpr int kSubtiles = kWarpColumns / 16;  // the products that a warpgroup makes at each step
using Sums = float[kSubtiles][kRows / 2];

struct Sm90Gemm { FIELDS_OF(Sm90Gemm, a, b, rows, columns, depth, split_k, tasks, epilogue); };

struct Stage {
  Line b[kColumns], a[kRows];
};

// Eight rows of a warp's sums, between the tensor core's layout and memory's. The padding spreads the banks.
using Staging = Run<float, kRunSums>[8][kWarpColumns / kRunSums + 1];

struct SharedStorage {
  Pipeline<Stage, int> pipeline;
  Staging staging[kConsumerWarps];
};
static_assert(sizeof(SharedStorage) == SHARED_BYTES);

using PipelineState = Pipeline<Stage, int>::State;

// One split-K part of one tile. The order is that of kernels/product.py, and so is the shift of the last rows.
struct WorkTile {
  int first_owned_row, first_row, first_column, part, first_step, end_step;

  WorkTile(const Sm90Gemm& arguments, int number) {
    const int rows = arguments.rows, split_k = arguments.split_k, tile = number / split_k;
    const int down = divide_up(rows, kRows), across = divide_up(arguments.columns, kColumns);
    const int band = tile / (kBandTiles * across) * kBandTiles, in_band = tile % (kBandTiles * across);
    const int height = min(down - band, kBandTiles);
    first_owned_row = (band + in_band % height) * kRows;
    first_row = max(0, min(first_owned_row, rows - kRows));
    first_column = in_band / height * kColumns;

    const int steps = divide_up(arguments.depth, kStep), share = divide_up(steps, split_k);
    part = number % split_k;
    first_step = part * share;
    end_step = min(steps, first_step + share);
  }
};

inline void produce(const Sm90Gemm& arguments, SharedStorage& shared) {
  PipelineState state{shared.pipeline};
  for (int number = blockIdx.x; number < arguments.tasks; number += gridDim.x) {
    const WorkTile task(arguments, number);
    for (int step = task.first_step; step < task.end_step; ++step, state.advance()) {
      Stage& stage = state.stage();
      state.producer_acquire();
      state.full().arrive_expect_tx(sizeof stage);
      arguments.b.tma_load(stage.b, task.first_column / kInterleave, 0, step * kStep, state.full());
      arguments.a.tma_load(stage.a, task.first_row, 0, step * kStep, state.full());
    }
  }
}

// Subtiles take groups of eight columns in turn, so that all of a warp's columns are neighbours.
inline void start_subtile(float (&sums)[kRows / 2], const Stage& stage, int warp, int subtile, bool accumulates) {
  const int warpgroup = warp / (kWarpgroup / kWarp);
  const Line* first = stage.b + warpgroup * (kColumns / 2) + subtile * kGroupLines;
  wgmma<B_ENTRY, A_ENTRY>(sums, first, kSubtiles * kGroupLines, stage.a, accumulates);
}

inline void sum_in_tensor_core(Sums& sums, const WorkTile& task, PipelineState& state, int warp) {
  int busy_stage = -1;
  for (auto& subtile : sums) fence_operand(subtile);
  for (int step = task.first_step; step < task.end_step; ++step, state.advance()) {
    state.consumer_wait();
    UNROLLED for (int subtile = 0; subtile < kSubtiles; ++subtile)
      start_subtile(sums[subtile], state.stage(), warp, subtile, true);
    wgmma_wait_group<kSubtiles>();
    if (busy_stage >= 0) state.pipeline.consumer_release_after_wgmma(busy_stage);
    busy_stage = state.index;
  }
  wgmma_wait_group<0>();
  for (auto& subtile : sums) fence_operand(subtile);
  if (busy_stage >= 0) state.pipeline.consumer_release_after_wgmma(busy_stage);
}

// The tensor core keeps only about 14 bits of an FP8 sum, so each step's is added outside it.
inline void sum_in_registers(Sums& sums, const WorkTile& task, PipelineState& state, int warp) {
  for (int step = task.first_step; step < task.end_step; ++step, state.advance()) {
    state.consumer_wait();
    UNROLLED for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      float terms[kRows / 2];
      start_subtile(terms, state.stage(), warp, subtile, false);
      wgmma_wait_group<0>();
      fence_operand(terms);
      if (subtile == kSubtiles - 1) state.pipeline.consumer_release_after_wgmma(state.index);
      UNROLLED for (int i = 0; i < kRows / 2; ++i) sums[subtile][i] += terms[i];
      fence_operand(sums[subtile]);
    }
  }
}

inline void write_staging(Staging& staging, const Sums& sums, int first_row) {
  __syncwarp();
  UNROLLED for (int i = 0; i < 4 * kSubtiles; ++i) {
    const int subtile = i / 4, half = i / 2 % 2, row = lane() % 4 * 2 + i % 2;
    const int column = 8 * (kSubtiles * half + subtile) + lane() / 4;
    staging[row][column / kRunSums].at[column % kRunSums] = sums[subtile][first_row / 2 + i % 4];
  }
  __syncwarp();
}

// At each pass a lane takes one run from the staging buffer. Its row's terms were asked for some passes before.
inline void store_sums(const Sums& sums, const WorkTile& task, const Sm90Gemm& arguments, Staging& staging, int warp) {
  constexpr int kRowLanes = kWarpColumns / kRunSums, kPassRows = kWarp / kRowLanes, kPasses = kRows / kPassRows;
  constexpr int kLead = sizeof(EpilogueColumns::RowTerms::addends) > 8 ? 4 : 8;  // as many as registers allow
  const int lane_row = threadIdx.x % kWarp / kRowLanes, run = threadIdx.x % kRowLanes, rows = arguments.rows;
  const int first_column = task.first_column + warp * kWarpColumns + run * kRunSums;
  const EpilogueColumns columns(arguments.epilogue, first_column, arguments.columns);
  const auto row_at = [&](int pass) { return task.first_row + pass * kPassRows + lane_row; };
  const Index first_stored = task.part * rows + row_at(0);

  EpilogueColumns::RowTerms terms[kPasses];
  UNROLLED for (int pass = -kLead; pass < kPasses; ++pass) {
    if (pass + kLead < kPasses) terms[pass + kLead] = columns.fetch(min(row_at(pass + kLead), rows - 1));
    if (pass < 0) continue;
    if (pass * kPassRows % 8 == 0) write_staging(staging, sums, pass * kPassRows);
    const int row = row_at(pass);
    const auto taken = staging[pass * kPassRows % 8 + lane_row][run];
    columns.finish(first_stored + pass * kPassRows, row >= task.first_owned_row && row < rows, taken, terms[pass]);
  }
}

inline void consume(const Sm90Gemm& arguments, SharedStorage& shared, int warp) {
  PipelineState state{shared.pipeline};
  for (int number = blockIdx.x; number < arguments.tasks; number += gridDim.x) {
    const WorkTile task(arguments, number);
    Sums sums = {};
    if constexpr (SUMS_IN_REGISTERS) sum_in_registers(sums, task, state, warp);
    else sum_in_tensor_core(sums, task, state, warp);
    if (number + gridDim.x >= arguments.tasks) pdl_launch_dependents();
    store_sums(sums, task, arguments, shared.staging[warp], warp);
  }
}

extern "C" __global__ void __launch_bounds__(3 * kWarpgroup, 1) gemm_sm90(const __grid_constant__ Sm90Gemm arguments) {
  SharedStorage& shared = shared_memory<SharedStorage>();
  const int warp = warp_in_block();
  const bool is_producer = threadIdx.x == kConsumerWarps * kWarp;
  if (is_producer) {
    arguments.a.prefetch(), arguments.b.prefetch();
    shared.pipeline.init(kConsumerWarps);
  }
  __syncthreads();
  pdl_wait();

  if (warp >= kConsumerWarps) {
    setmaxnreg_dec<24>();
    if (is_producer) produce(arguments, shared);
  } else {
    setmaxnreg_inc<240>();
    consume(arguments, shared, warp);
  }
}
