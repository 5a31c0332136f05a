// What the tile graphs share: the dynamic tile scheduler, the flags between thread blocks, and the warps' roles.
//
// Tasks are numbered so that each depends only on lower numbers, and a persistent thread block takes the next number
// when it is about to be free. So it only ever waits for others that are running, whatever else fills the GPU.
#include "_kernels/mainloop.cuh"

inline Index triangular(int side) { return Index(side) * (side + 1) / 2; }

// A tile in a workspace that holds each matrix's lower tiles, row by row. On the diagonal it is a triangle of slots.
template <class T = Slab> T* packed_tile(Slab* packed, int tiles, int matrix, int row, int column) {
  return reinterpret_cast<T*>(packed + (matrix * triangular(tiles) + triangular(row) + column) * kTileSlabs);
}

// A flag between thread blocks: zero at launch, and only ever raised. Each has a cache line to itself.
struct Counter {
  int value, padding[31];
};

// By a whole warp.
inline int next_work_index(Counter& work_index) { return uniform(lane() == 0 ? atomicAdd(&work_index.value, 1) : 0); }

// A warp waits until two counters have both reached a target, and gets the lesser. From then on its copies see
// what was written before. Even lanes ask one counter and odd lanes the other, which takes half the time.
inline int await_both(const Counter& first, const Counter& second, int target) {
  const Counter& own = lane() % 2 ? second : first;
  int seen;
  do seen = load_acquire(&own.value);
  while (!__all_sync(kAllLanes, seen >= target));
  __syncwarp();
  fence_proxy_async_global();
  return min(from_lane(0, seen), from_lane(1, seen));
}

// Fills a stage for every kStep slabs from `first` to `end`, each as soon as two rows of tiles have finished them.
template <int kStep, class Fill>
void produce_slabs(PipelineState& state, const Counter& one, const Counter& other, int first, int end, Fill fill) {
  for (int slab = first; slab < end;) {
    const int ready = min(end, await_both(one, other, slab + kStep));
#pragma unroll 1
    for (; slab + kStep <= ready; slab += kStep, state.advance()) {
      state.producer_acquire();
      fill(state.stage(), slab - first);
      state.producer_commit();
    }
  }
}

// The same for what `solve_tile` needs of a diagonal tile, where a column's triangle and the next row are neighbours.
inline void produce_diagonal_tile(PipelineState& state, const Slot* diagonal, const Counter& finished, int first_slab) {
  produce_slabs<1>(state, finished, finished, first_slab, first_slab + kTileBlocks, [&](Stage& stage, int column) {
    const int next_row_slots = column + 1 < kTileBlocks ? column + 1 : 0;
    state.copy(stage.diagonal, row_of(diagonal, column) + column, 1 + next_row_slots);
  });
}

// tile = tile * L^-T, packed. Each stage has one column's triangle of L, and then L's row of blocks for the next.
// In each of its turns a warp calls `solve(column, row, triangle)`, which returns the row packed, and at the end
// `keep(column, row, packed row)`. `units_for` takes the triangle, and returns what a `ColumnUpdate` needs.
template <bool kKeepsLowByLow, class UnitsFor, class Solve, class Keep>
void solve_tile(Slot* tile, unsigned char* forms, PipelineState& state, PingPong pingpong, UnitsFor units_for,
                Solve solve, Keep keep) {
  const int first = 2 * pingpong.pair() * kTileBlocks, own = first + lane() / kBlock * kTileBlocks;
  const BlockRow rows[2] = {{tile + first, forms + first}, {tile + first + kTileBlocks, forms + first + kTileBlocks}};
  bool has_floats = false;
#pragma unroll 1
  for (int column = pingpong.team(); column < kTileBlocks; column += 2) {
    if (column > 0) {
      Slot* above = state.stage().diagonal;
      Triangle& before = above->as<Triangle>();
      state.consumer_wait();
      const auto units = units_for(before);
      using Update = ColumnUpdate<decltype(units), kKeepsLowByLow>;
      Update{pingpong, {rows[0], rows[1]}, {above + 1, before.next_forms()}, column, units}.run(has_floats);
      state.consumer_release_unfenced(), state.advance();
    }
    Slot& slot = tile[own + column];
    Row row = slot.get_row();
    state.consumer_wait();
    const PackedRow packed = solve(column, row, state.stage().diagonal->as<Triangle>());
    __syncwarp();
    store_packed(slot, packed);
    if (IS_SPLIT && own_row() == 0) forms[own + column] = packed.form;
    pingpong.end_turn(column, kTileBlocks);
    keep(column, row, packed);
    state.consumer_release_unfenced(column + 1 < kTileBlocks ? 1 : 2), state.advance();
  }
  if (pingpong.team() == 0) state.advance();
}

template <class Task> Task uniform_task(Task task) {
  const auto [matrix, row, column] = task;
  return {uniform(matrix), uniform(row), uniform(column)};
}

// How a thread block's warps agree on its tasks.
template <class Task> struct TileScheduler {
  Mbarrier written[kTileBlocks];  // a phase for each task: a team has written this slab to the workspace
  Task tasks[2];                  // in turn

  void init() {
    for (Mbarrier& barrier : written) barrier.init(kTileBlocks / 2);
  }

  Task task(int phase) const { return uniform_task(tasks[phase % 2]); }

  // Raises a counter past `first` as the consumers write each slab, and calls `finish` before the last time.
  // To raise it waits for all earlier writes, so slabs that were written meanwhile go together.
  template <class Finish> void signal_slabs(int phase, Counter& finished, int first, Finish finish) {
    for (int slabs = 0; slabs < kTileBlocks;) {
      written[slabs++].wait(phase);
      while (slabs < kTileBlocks && written[slabs].test_wait(phase)) ++slabs;
      if (slabs == kTileBlocks) finish();
      store_release(&finished.value, first + slabs);
    }
  }
};

// A warp-specialised thread block. The consumers come first, one for each 16 rows of the tile. A producer and a
// signalling warp deal with the flags for them. Each role is called for every task.
//
// The producer takes the next task only once the consumers have written the slab kAwaited: a task taken earlier would
// wait here while other thread blocks are idle.
template <class SharedStorage, class Consumer, int kAwaited, auto produce, auto signal, class Graph>
void run_tile_graph(const Graph& graph) {
  static_assert(sizeof(SharedStorage) <= SHARED_BYTES);
  SharedStorage& shared = shared_memory<SharedStorage>();
  if (threadIdx.x == 0) shared.init();
  __syncthreads();
  pdl_wait();

  const auto run_consumer = [&](int warp) {
    PipelineState state{shared.pipeline};
    for (int phase = 0;; ++phase) {
      bar_sync<kTaskBarrier>(kTileBlocks + 1);
      const auto task = shared.scheduler.task(phase);
      if (!task.exists()) return bar_arrive<kStartBarrier>(kTileBlocks + 1);  // so that the signalling warp ends too
      Consumer{graph, shared, task, warp}.run(state);
    }
  };
  const auto run_producer = [&] {
    PipelineState state{shared.pipeline};
    for (int phase = 0;; ++phase) {
      const auto task = graph.next_task();
      if (lane() == 0) shared.scheduler.tasks[phase % 2] = task;
      bar_arrive<kTaskBarrier>(kTileBlocks + 1);
      if (!task.exists()) return cp_async_wait_all();
      produce(graph, task, state);
      shared.scheduler.written[kAwaited].wait(phase);
    }
  };
  const auto run_signalling_warp = [&] {
    for (int phase = 0;; ++phase) {
      bar_sync<kStartBarrier>(kTileBlocks + 1);
      const auto task = shared.scheduler.task(phase);
      if (!task.exists()) return;
      signal(graph, shared, task, phase);
    }
  };

  const int warp = warp_in_block();
  if (warp < kTileBlocks) {
    WIDE_ONLY(setmaxnreg_inc<232>());  // eight consumers need more than their share, and the other warpgroup less
    run_consumer(warp);
  } else {
    WIDE_ONLY(setmaxnreg_dec<40>());
    if (warp == kTileBlocks) run_producer();
    if (warp == kTileBlocks + 1) run_signalling_warp();
  }
}
