// Matrices of any size, in one launch: a left-looking graph of tiles.
//
// A task subtracts from its tile the products of the tiles to its left. Then it factors it, or solves it against the
// diagonal tile above. Results are announced a slab at a time, so each task runs just behind those that it needs.
// The workers only compute. Two more warps do all the waiting on memory: a feeder and an announcer.
#include "linalg/_cholesky/worker.cuh"

// Sends a stage for every `step` slabs from `first` to `end`, each as soon as two rows of tiles have finished them.
template <class Fill> void send_slabs(Cursor& cursor, const Counter& one, const Counter& other, int first, int end, int step, Fill fill) {
  for (int slab = first; slab < end;) {
    const int ready = min(end, await_both(one, other, slab + step));
#pragma unroll 1
    for (; slab + step <= ready; slab += step, cursor.advance()) cursor.claim(), fill(cursor.stage(), slab - first), cursor.send();
  }
}

inline void feed_task(const Graph& graph, Task task, Cursor& cursor) {
  const Counter &own = graph.finished_slabs(task.matrix, task.row), &above = graph.finished_slabs(task.matrix, task.column);
  const Slab *left = graph.row_slabs(task.matrix, task.row), *right = graph.row_slabs(task.matrix, task.column);
  send_slabs(cursor, own, above, 0, task.first_slab(), kStepSlabs, [&](Stage& stage, int slab) {
    cursor.copy(stage.left, left + slab, kStepSlabs);
    if (!task.is_diagonal()) cursor.copy(stage.right, right + slab, kStepSlabs);
  });
  if (task.is_diagonal()) return;

  const Slot* diagonal = graph.diagonal_slots(task.matrix, task.column);
  send_slabs(cursor, above, above, task.first_slab(), task.first_slab() + kTileBlocks, 1, [&](Stage& stage, int slab) {
    cursor.copy(stage.diagonal, row_of(diagonal, slab) + slab, slab + 1 < kTileBlocks ? slab + 2 : 1);
  });
}

inline void feed(const Graph& graph, Shared& shared) {
  Cursor cursor{shared.ring};
  for (int round = 0;; ++round) {
    const Task task = uniform(graph.task_for(draw_ticket(*graph.tickets)));
    if (lane() == 0) shared.tasks[round % 2] = task;
    arrive(kTaskBarrier, kTileBlocks + 1);
    if (!task.exists()) return;
    feed_task(graph, task, cursor);
    shared.written[kTileBlocks - 2].await_end_of(round);  // a task drawn earlier would wait here, while others are idle
  }
}

// A matrix's diagonal tiles are factored in order, so the first failure reported is the first of all.
inline void report_failure(const Graph& graph, Shared& shared, Task task) {
  int& info = graph.problem.info[task.matrix];
  if (task.row == 0) info = 0;
  if (shared.failure != kNoFailure && info == 0) info = shared.failure;
  shared.failure = kNoFailure;
}

// The zeros that mirror a tile, along whichever lines are contiguous.
inline void clear_mirror_image(const Matrix& l, Task task) {
  const bool by_rows = l.is_row_major();
  const int first_line = (by_rows ? task.column : task.row) * kTile, start = (by_rows ? task.row : task.column) * kTile;
#pragma unroll 1
  for (int block = 0; block < kTileBlocks; ++block) {
    if (task.is_diagonal()) clear_above(l, start, kTileBlocks, block);
    else (by_rows ? l : l.transposed()).clear(first_line + block * kBlock, start, kTile);
  }
}

// To raise a counter waits for all earlier writes, so slabs that were written meanwhile go together.
inline void announce_slabs(const Graph& graph, Shared& shared, Task task, int round) {
  Counter& finished = graph.finished_slabs(task.matrix, task.row);
  for (int slabs = 0; slabs < kTileBlocks;) {
    shared.written[slabs++].await_end_of(round);
    while (slabs < kTileBlocks && shared.written[slabs].has_ended(round)) ++slabs;
    if (slabs == kTileBlocks && task.is_diagonal()) report_failure(graph, shared, task);
    store_release(&finished.value, task.first_slab() + slabs);
  }
}

inline void announce(const Graph& graph, Shared& shared) {
  for (int round = 0;; ++round) {
    arrive_and_wait(kStartBarrier, kTileBlocks + 1);
    const Task task = uniform(shared.task(round));
    if (!task.exists()) return;
    clear_mirror_image(graph.problem.l.matrix(task.matrix, graph.problem.n), task);
    arrive_and_wait(kWakeBarrier, kTileBlocks + 1);
    if (lane() == 0) announce_slabs(graph, shared, task, round);
    __syncwarp();
  }
}

inline void work(const Graph& graph, Shared& shared, int warp) {
  Cursor cursor{shared.ring};
  for (int round = 0;; ++round) {
    arrive_and_wait(kTaskBarrier, kTileBlocks + 1);
    const Task task = uniform(shared.task(round));
    if (!task.exists()) return arrive(kStartBarrier, kTileBlocks + 1);
    Worker(graph, shared, task, warp).run(cursor);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) cholesky_tile_graph(const __grid_constant__ Graph graph) {
  Shared& shared = shared_memory<Shared>();
  const int warp = warp_in_block();
  if (threadIdx.x == 0) shared.prepare();
  __syncthreads();
  await_earlier_work();

  if (warp < kTileBlocks) {
#ifdef WGMMA_FORM
    grow_registers<232>();
#endif
    work(graph, shared, warp);
  } else {
#ifdef WGMMA_FORM
    shrink_registers<40>();
#endif
    if (warp == kFeeder) feed(graph, shared);
    if (warp == kAnnouncer) announce(graph, shared);
  }
}
