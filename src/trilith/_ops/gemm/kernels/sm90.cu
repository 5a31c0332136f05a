// Hopper's warp-specialised, persistent GEMM of 8- or 16-bit operands. One producer thread fills a pipeline by TMA.
// Two consumer warpgroups run wgmma on it, each at its own pace: one adds or stores while the other multiplies.
// The narrowest tiles have only one.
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

constexpr int kClusterParts = CLUSTER_PARTS;  // past 1, a tile's split-K parts are a cluster, which has no other tile

constexpr int kWarpgroup = 128, kConsumerWarps = kColumns > 64 ? 8 : 4;
constexpr bool kMovesRegisters = kConsumerWarps == 8;  // for which the producer needs a whole warpgroup
constexpr int kWarpColumns = kColumns / kConsumerWarps;
constexpr int kSubtiles = kWarpColumns / 16;  // the products that a warpgroup makes at each step
using Sums = float[kSubtiles][kRows / 2];

constexpr int kOwnGroups = (kRows / 8 + kClusterParts - 1) / kClusterParts;  // of eight rows, which one part stores
using OwnSums = float[kSubtiles][4 * kOwnGroups];

struct Sm90Gemm { FIELDS_OF(Sm90Gemm, a, b, rows, columns, depth, split_k, tasks, epilogue); };

struct Stage {
  Line b[kColumns], a[kRows];
};

// Eight rows of a warp's sums, between the tensor core's layout and memory's. The padding spreads the banks.
using Staging = Run<float, kRunSums>[8][kWarpColumns / kRunSums + 1];

struct SharedStorage {
  Pipeline<Stage, int> pipeline;
  Staging staging[kConsumerWarps];
  Mbarrier has_parts;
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

  // The test always holds. Without it ptxas would put the divisions above after the wait.
  void await_earlier_work() const {
    if ((first_row | first_column | first_step | end_step) >= 0) pdl_wait();
  }
};

inline void produce(const Sm90Gemm& arguments, SharedStorage& shared) {
  PipelineState state{shared.pipeline};
  for (int number = blockIdx.x; number < arguments.tasks; number += gridDim.x) {
    const WorkTile task(arguments, number);
    task.await_earlier_work();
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

// Each part gets the others' sums for its own rows, in the room of its stages, and adds them up in order.
inline void reduce_in_cluster(OwnSums& own, const Sums& sums, int part, SharedStorage& shared) {
  using Inbox = Run<float, 4>[kClusterParts][kOwnGroups][kSubtiles][kConsumerWarps * kWarp];
  static_assert(kClusterParts == 1 || sizeof(Inbox) <= sizeof shared.pipeline.stages);
  Inbox& inbox = reinterpret_cast<Inbox&>(shared.pipeline.stages);
  const int groups = min(kOwnGroups, max(0, kRows / 8 - part * kOwnGroups));
  if (threadIdx.x == 0) shared.has_parts.arrive_expect_tx((kClusterParts - 1) * groups * sizeof inbox[0][0]);
  cluster_sync();
  UNROLLED for (int turn = 0; turn < kClusterParts * kOwnGroups; ++turn) {
    const int owner = turn % kClusterParts, place = turn / kClusterParts, first = 4 * (owner * kOwnGroups + place);
    if (first >= kRows / 2) continue;
    UNROLLED for (int subtile = 0; subtile < kSubtiles; ++subtile) {
      const auto bits = [&](int i) { return unsigned(__float_as_int(sums[subtile][first + i])); };
      uint4& to = reinterpret_cast<uint4&>(inbox[part][place][subtile][threadIdx.x]);
      const uint4 word = {bits(0), bits(1), bits(2), bits(3)};
      if (owner == part) to = word;
      else shared.has_parts.st_async(owner, &to, word);
    }
  }
  shared.has_parts.wait_for_cluster(0);
  UNROLLED for (int subtile = 0; subtile < kSubtiles; ++subtile)
    UNROLLED for (int place = 0; place < kOwnGroups; ++place)
      UNROLLED for (int from = 0; from < kClusterParts; ++from) {
        const Run<float, 4> terms = inbox[from][place][subtile][threadIdx.x];
        UNROLLED for (int i = 0; i < 4; ++i) own[subtile][4 * place + i] += terms.at[i];
      }
}

inline void write_staging(Staging& staging, const OwnSums& sums, int first_row) {
  __syncwarp();
  UNROLLED for (int i = 0; i < 4 * kSubtiles; ++i) {
    const int subtile = i / 4, half = i / 2 % 2, row = lane() % 4 * 2 + i % 2;
    const int column = 8 * (kSubtiles * half + subtile) + lane() / 4;
    staging[row][column / kRunSums].at[column % kRunSums] = sums[subtile][first_row / 2 + i % 4];
  }
  __syncwarp();
}

// At each pass a lane takes one run from the staging buffer. Its row's terms were asked for some passes before.
class TileStore {
  static constexpr int kRowLanes = kWarpColumns / kRunSums, kPassRows = kWarp / kRowLanes;
  static constexpr int kPasses = 8 * kOwnGroups / kPassRows;
  static constexpr int kLead = sizeof(EpilogueColumns::RowTerms::addends) > 8 ? 4 : 8;  // as many as registers allow
  static constexpr int kAhead = 2;  // passes, whose way through the staging buffer is then hidden
  const WorkTile& task;
  const int lane_row = lane() / kRowLanes, run = lane() % kRowLanes;
  const int rows, first_row = task.first_row + (kClusterParts > 1 ? task.part * 8 * kOwnGroups : 0) + lane_row;
  const EpilogueColumns columns;
  EpilogueColumns::RowTerms terms[kPasses];

  void fetch(int pass) {
    if (pass < kPasses) terms[pass] = columns.fetch(min(first_row + pass * kPassRows, rows - 1));
  }

 public:
  TileStore(const WorkTile& task, const Sm90Gemm& arguments, int warp)
      : task(task), rows(arguments.rows),
        columns(arguments.epilogue, task.first_column + warp * kWarpColumns + run * kRunSums, arguments.columns) {
    UNROLLED for (int pass = 0; pass < kLead; ++pass) fetch(pass);
  }

  void finish(const OwnSums& sums, Staging& staging) {
    const int end = kClusterParts > 1 ? min(rows, task.first_row + kRows) : rows;
    const Index first_stored = (kClusterParts > 1 ? 0 : task.part * rows) + first_row;
    Run<float, kRunSums> runs[kPasses];
    UNROLLED for (int pass = -kAhead; pass < kPasses; ++pass) {
      if (const int next = pass + kAhead; next < kPasses) {
        if (next * kPassRows % 8 == 0) write_staging(staging, sums, next * kPassRows);
        runs[next] = staging[next * kPassRows % 8 + lane_row][run];
      }
      if (pass < 0) continue;
      fetch(pass + kLead);
      const int down = pass * kPassRows, row = first_row + down;
      columns.finish(first_stored + down, row >= task.first_owned_row && row < end, runs[pass], terms[pass]);
    }
  }
};

// If there are registers for them, the epilogue's first terms come during the mainloop.
constexpr bool kFetchesEarly = (kSubtiles + SUMS_IN_REGISTERS) * kRows / 2 <= 144;

inline void consume(const Sm90Gemm& arguments, SharedStorage& shared, int warp) {
  PipelineState state{shared.pipeline};
  for (int number = blockIdx.x; number < arguments.tasks; number += gridDim.x) {
    const WorkTile task(arguments, number);
    task.await_earlier_work();
    OwnSums own = {};
    const auto multiply = [&](Sums& sums) {
      if constexpr (SUMS_IN_REGISTERS) sum_in_registers(sums, task, state, warp);
      else sum_in_tensor_core(sums, task, state, warp);
      if (number + gridDim.x >= arguments.tasks) pdl_launch_dependents();
    };
    const auto sum = [&] {
#if CLUSTER_PARTS > 1
      Sums sums = {};
      multiply(sums), reduce_in_cluster(own, sums, task.part, shared);
#else
      multiply(own);
#endif
    };
    if (!kFetchesEarly) sum();
    TileStore store(task, arguments, warp);
    if (kFetchesEarly) sum();
    store.finish(own, shared.staging[warp]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) gemm_sm90(const __grid_constant__ Sm90Gemm arguments) {
  SharedStorage& shared = shared_memory<SharedStorage>();
  const int warp = warp_in_block();
  const bool is_producer = threadIdx.x == kConsumerWarps * kWarp;
  if (is_producer) {
    arguments.a.prefetch(), arguments.b.prefetch();
    shared.pipeline.init(kConsumerWarps), shared.has_parts.init(1);
  }
  __syncthreads();

  if (warp >= kConsumerWarps) {
    if constexpr (kMovesRegisters) setmaxnreg_dec<24>();
    if (is_producer) produce(arguments, shared);
    if (kClusterParts > 1) cluster_sync();
  } else {
    if constexpr (kMovesRegisters) setmaxnreg_inc<240>();
    consume(arguments, shared, warp);
  }
}
