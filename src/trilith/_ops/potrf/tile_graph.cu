// Matrices of any size, in one launch: a left-looking graph of tiles, whose tasks each thread block takes one by one.
//
// A task subtracts from its tile the products of the tiles to its left. Then it factors it, or solves it against the
// diagonal tile above. Results are signalled a slab at a time, so each task runs just behind those that it needs.
#include "_ops/potrf/leading.cuh"

// A tile of a matrix.
struct CholeskyTask {
  int matrix, row, column;

  bool exists() const { return matrix >= 0; }
  bool is_diagonal() const { return row == column; }
  // For a warp's rows. square.cuh says why that matters.
  bool is_near_diagonal(int warp) const { return row == column || (row == column + 1 && 2 * warp < kTileBlocks); }
  int first_slab() const { return column * kTileBlocks; }
};

struct CholeskyGraph {
  FIELDS_OF(CholeskyGraph, problem, diagonal, packed, work_index, group, raster, is_chain_bound);

  int leading_slabs(CholeskyTask task) const {
    return is_chain_bound && task.is_diagonal() && task.column > 0 ? kLeadingSlabs : 0;
  }
  int mainloop_slabs(CholeskyTask task) const { return task.first_slab() - leading_slabs(task); }
  int tiles() const { return divide_up(problem.n, kTile); }
  Counter& finished_slabs(int matrix, int row) const { return work_index[1 + matrix * tiles() + row]; }
  Slab* row_slabs(int matrix, int row) const { return packed_tile(packed, tiles(), matrix, row, 0); }
  Slot* diagonal_slots(int matrix, int row) const { return packed_tile<Slot>(packed, tiles(), matrix, row, row); }

  CholeskyTask next_task() const { return uniform_task(task_for(next_work_index(*work_index))); }  // by a whole warp

  // The matrices of a group take turns at each of their tiles.
  CholeskyTask task_for(int work) const {
    const int batch = problem.batch, tasks = triangular(tiles());
    if (work >= batch * tasks) return {-1, 0, 0};
    const int first_matrix = work / tasks / int(group) * int(group), members = min(int(group), batch - first_matrix);
    const int in_group = work - first_matrix * tasks;
    return tile_at(first_matrix + in_group % members, in_group / members);
  }

 private:
  // Raster by raster, and in each of them row by row.
  CholeskyTask tile_at(int matrix, int place) const {
    const int width = raster, in_corner = triangular(width);
    int first = 0;
    for (int below = tiles() - width; below > 0 && place >= in_corner + below * width; below -= width)
      place -= in_corner + below * width, first += width;
    if (const int past = place - in_corner; past >= 0)
      return {matrix, first + width + past / width, first + past % width};
    int row = 0;
    while (place > row) place -= ++row;
    return {matrix, first + row, first + place};
  }
};

struct alignas(128) SharedStorage {
  Slot tile[kTileBlocks * kTileBlocks], staging[kTileBlocks];
  Pipeline<Stage> pipeline;
  Real scales[2 * kTile];  // for the tile's rows, then for its columns
  TileScheduler<CholeskyTask> scheduler;
  int failure;
  unsigned char forms[kTileBlocks * kTileBlocks];  // of the tile's blocks, once they are packed

  void init() { pipeline.init(kTileBlocks), scheduler.init(), failure = kNoFailure; }
};

// The consumers are still busy with their last task, so its successor's tile can be fetched.
inline void prefetch_tile(const View& a, CholeskyTask task) {
  constexpr int kLineEntries = 128 / sizeof(Real);
  const View by_lines = a.is_row_major() ? a : a.transposed();
  const int top = (a.is_row_major() ? task.row : task.column) * kTile, left = (task.row + task.column) * kTile - top;
#pragma unroll 1
  for (int row = top + lane(); row < min(top + kTile, a.rows); row += kWarp)
    UNROLLED for (int column = 0; column < kTile; column += kLineEntries)
      if (left + column < a.columns) prefetch_to_l2(by_lines.address(row, left + column));
}

inline void produce(const CholeskyGraph& graph, CholeskyTask task, PipelineState& state) {
  prefetch_tile(graph.problem.a.view(task.matrix, graph.problem.n), task);
  const Counter& own = graph.finished_slabs(task.matrix, task.row);
  const Counter& above = graph.finished_slabs(task.matrix, task.column);
  const Slab *left = graph.row_slabs(task.matrix, task.row), *right = graph.row_slabs(task.matrix, task.column);
  produce_slabs<kStepSlabs>(state, own, above, 0, graph.mainloop_slabs(task), [&](Stage& stage, int slab) {
    state.copy(stage.step.left.slabs, left + slab, kStepSlabs);
    if (!task.is_diagonal()) state.copy(stage.step.right, right + slab, kStepSlabs);
  });
  if (!task.is_diagonal())
    produce_diagonal_tile(state, graph.diagonal_slots(task.matrix, task.column), above, task.first_slab());
}

// A consumer's part in a task: 16 rows of the mainloop, then its turns in shared memory.
struct Consumer {
  const CholeskyGraph& graph;
  SharedStorage& shared;
  const CholeskyTask task;
  const int warp;
  const PingPong pingpong{warp, kTileBlocks};

  void run(PipelineState& state) const {
    load_scaled();
    const WarpRole role = {warp, task.is_diagonal(), task.is_near_diagonal(warp)};
    subtract_rows(own_slots(), own_blocks(), state, graph.mainloop_slabs(task) / kStepSlabs, role);
    bar_arrive<kWakeBarrier>(kTileBlocks + 1);
    if (task.is_diagonal()) return factor();
    bar_sync<kTileBarrier>(kTileBlocks);
    solve(state);
  }

  View matrix_of(const Squares& batch) const { return batch.view(task.matrix, graph.problem.n); }
  Slot* own_slots() const {
    return shared.tile + (task.is_diagonal() ? DiagonalSquare::place_of(warp, 0) : warp * kTileBlocks);
  }
  Slab* own_slabs() const { return graph.row_slabs(task.matrix, task.row) + task.first_slab(); }
  int own_blocks() const { return task.is_diagonal() ? warp + 1 : kTileBlocks; }

  Destination destination() const {
    return {matrix_of(graph.problem.l), task.row * kTile, task.column * kTile, shared.staging + warp};
  }

  void load_scaled() const {
    const int n = graph.problem.n, top = task.row * kTile + warp * kBlock;
    const int index = (threadIdx.x < kTile ? task.row : task.column) * kTile + threadIdx.x % kTile;
    const Real diagonal_entry = index < n ? *matrix_of(graph.diagonal).address(index, index) : 1;
    start_copying_blocks(own_slots(), own_blocks(), matrix_of(graph.problem.a), top, task.column * kTile);
    if (graph.is_chain_bound && task.row == task.column + 1) mark_unwritten(own_slabs() + kTileBlocks - kLeadingSlabs);
    shared.scales[threadIdx.x] = scale_for(diagonal_entry);
    cp_async_wait_all();
    bar_sync<kStartBarrier>(kTileBlocks + 1);
    const Real* scales = shared.scales;
    pad_and_scale(own_slots(), own_blocks(), n - top, task.is_diagonal(), scales + warp * kBlock, scales + kTile);
  }

  void solve(PipelineState& state) const {
    const Destination l = destination();
    const int first = 2 * pingpong.pair();
    const Real scale = shared.scales[first * kBlock + lane()];
    Slab* slabs = own_slabs();
    const auto solve = [&](int, Row& row, const Triangle& triangle) {
      substitute(row, triangle, [](auto) {});
      return pack(row, kScaledUnit, may_be_large(scale));
    };
    const auto keep = [&](int column, const Row& row, const PackedRow& packed) {
      slabs[column].store(first + lane() / kBlock, packed, kScaledUnit);
      arrive_as_warp(shared.scheduler.written[column]);
      l.store(row, scale, first, 2, column);
    };
    const auto units_for = [](Triangle&) { return ScaledUnits(); };
    solve_tile<false>(shared.tile, shared.forms, state, pingpong, units_for, solve, keep);
  }

  void share_triangle(Slot& to, int column) const {
    __syncwarp();
    const int next_row = min(column + 1, kTileBlocks - 1);
    const unsigned char form = shared.forms[DiagonalSquare::place_of(next_row, lane() % kTileBlocks)];
    to.copy_from(shared.tile[DiagonalSquare::place_of(column, column)]), __syncwarp();
    if (IS_SPLIT && lane() <= column) to.as<Triangle>().next_forms()[lane()] = form;
  }

  // Awaits the other warps' rows, and brings the leading slabs. The first team has least to settle, so it has time for
  // all of them but the last.
  void complete(const DiagonalSquare& square) const {
    const int team = pingpong.team();
    const Counter& finished = graph.finished_slabs(task.matrix, task.row);
    if (team == 1) bar_sync<kTileBarrier>(kTileBlocks);
#pragma unroll 1
    for (int column = team ? -min(square.leading, 1) : -square.leading; column < team - 1; ++column)
      fetch_leading(square, 2 * pingpong.pair(), column, own_slabs()[column], finished, task.first_slab() + column + 1);
    if (team == 0) bar_sync<kTileBarrier>(kTileBlocks);
    else if (square.leading) pingpong.end_turn(-1, square.side);
  }

  void factor() const {
    const int side = min(kTileBlocks, divide_up(graph.problem.n, kBlock) - task.first_slab());
    const int leading = graph.leading_slabs(task);
    const DiagonalSquare square = {shared.tile, shared.forms, shared.scales, side, shared.failure, leading};
    Slot* copy = graph.diagonal_slots(task.matrix, task.row);
    const auto share_row = [&](int row, int column, const PackedRow& packed) {
      store_packed(row_of(copy, row)[column], packed);
    };
    complete(square);
    square.factor_into(destination(), pingpong, share_row, [&](int column) {
      if (pingpong.pair() == 0) share_triangle(row_of(copy, column)[column], column);
      arrive_as_warp(shared.scheduler.written[column]);
    });
#pragma unroll 1
    for (int column = side; column < kTileBlocks; ++column)
      if (pingpong.has_turn(column)) arrive_as_warp(shared.scheduler.written[column]);
  }
};

// The zeros that mirror a tile, along whichever lines are contiguous.
inline void clear_mirror_image(const View& l, CholeskyTask task) {
  const bool by_rows = l.is_row_major();
  const int top = (by_rows ? task.column : task.row) * kTile, left = (by_rows ? task.row : task.column) * kTile;
#pragma unroll 1
  for (int block = 0; block < kTileBlocks; ++block) {
    if (task.is_diagonal()) clear_above(l, top, kTileBlocks, block);
    else (by_rows ? l : l.transposed()).clear(top + block * kBlock, left, kTile);
  }
}

// A matrix's diagonal tiles are factored in order, so the first failure reported is the first of all.
inline void report_failure(const CholeskyGraph& graph, SharedStorage& shared, CholeskyTask task) {
  int& info = graph.problem.info[task.matrix];
  if (task.row == 0) info = 0;
  if (shared.failure != kNoFailure && info == 0) info = shared.failure;
  shared.failure = kNoFailure;
}

// The signalling warp tells other thread blocks of a task's progress. While there is none yet, it writes the zeros.
inline void signal_progress(const CholeskyGraph& graph, SharedStorage& shared, CholeskyTask task, int phase) {
  clear_mirror_image(graph.problem.l.view(task.matrix, graph.problem.n), task);
  bar_sync<kWakeBarrier>(kTileBlocks + 1);
  if (lane() > 0) return;
  Counter& finished = graph.finished_slabs(task.matrix, task.row);
  // Leading slabs come ahead of their flag. If that were stored after this task's, it would lower the counter.
  if (graph.leading_slabs(task))
    while (load_acquire(&finished.value) < task.first_slab()) continue;
  shared.scheduler.signal_slabs(phase, finished, task.first_slab(), [&] {
    if (task.is_diagonal()) report_failure(graph, shared, task);
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
cholesky_tile_graph(const __grid_constant__ CholeskyGraph graph) {
  run_tile_graph<SharedStorage, Consumer, kTileBlocks - 2, produce, signal_progress>(graph);
}
