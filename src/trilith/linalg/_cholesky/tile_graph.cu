// Matrices of any size, in one launch: a left-looking graph of tiles.
//
// A task subtracts from its tile the products of the tiles to its left. Then it factors it, or solves it against the
// diagonal tile above. Results are announced a slab at a time, so each task runs just behind those that it needs.
// The workers only compute. Two more warps do all the waiting on memory: a feeder and an announcer.
#include "linalg/_cholesky/worker.cuh"

// The tile's own entries, and with the first of them the diagonal's that give its scales.
inline void send_entries(const Graph& graph, Shared& shared, Task task, Cursor& cursor) {
  const Matrix a = graph.problem.a.matrix(task.matrix, graph.problem.n), diagonal = graph.diagonal.matrix(task.matrix, a.n);
  UNROLLED for (int first = 0; first < 2 * kTile; first += kWarp) {
    const int index = (first < kTile ? task.row : task.column) * kTile + first % kTile + lane();
    if (index < a.n) start_small_copy(&shared.diagonal_entries[first + lane()], diagonal.address(index, index));
  }
#pragma unroll 1
  for (int row = 0; row < kTileBlocks; row += 2, cursor.advance()) {
    cursor.claim();
#pragma unroll 1
    for (int i = 0; i < 2; ++i) {
      const int top = task.row * kTile + (row + i) * kBlock, blocks = task.is_diagonal() ? row + i + 1 : kTileBlocks;
      start_copying_blocks(cursor.stage().entries[i], a, top, task.column * kTile, blocks);
    }
    cursor.send_with_small_copies();
  }
}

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
    send_entries(graph, shared, task, cursor);
    feed_task(graph, task, cursor);
    // The next task is drawn so late that it does not wait long here, and so early that its entries arrive in time.
    shared.written[0].await_end_of(round);
  }
}

// A matrix's diagonal tiles are factored in order, so the first failure reported is the first of all.
inline void report_failure(const Graph& graph, Shared& shared, Task task) {
  int& info = graph.problem.info[task.matrix];
  if (task.row == 0) info = 0;
  if (shared.failure != kNoFailure && info == 0) info = shared.failure;
  shared.failure = kNoFailure;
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

// The zeros that mirror a tile below the diagonal.
inline void clear_mirror_image(const Graph& graph, Task task) {
  const Matrix l = graph.problem.l.matrix(task.matrix, graph.problem.n);
  const bool by_rows = l.is_row_major();
  const int first_line = (by_rows ? task.column : task.row) * kTile, start = (by_rows ? task.row : task.column) * kTile;
#pragma unroll 1
  for (int line = 0; line < kTile; line += kBlock) (by_rows ? l : l.transposed()).clear(first_line + line, start, kTile);
}

inline void announce(const Graph& graph, Shared& shared) {
  for (int round = 0;; ++round) {
    arrive_and_wait(kResultsBarrier, kTileBlocks + 1);
    const Task task = uniform(shared.task(round));
    if (!task.exists()) return;
    if (lane() == 0) announce_slabs(graph, shared, task, round);
    __syncwarp();
    if (!task.is_diagonal()) clear_mirror_image(graph, task);
  }
}

inline void work(const Graph& graph, Shared& shared, int warp) {
  Cursor cursor{shared.ring};
  for (int round = 0;; ++round) {
    arrive_and_wait(kTaskBarrier, kTileBlocks + 1);
    const Task task = uniform(shared.task(round));
    if (!task.exists()) return arrive(kResultsBarrier, kTileBlocks + 1);
    Worker(graph, shared, task, warp).run(cursor);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) cholesky_tile_graph(const __grid_constant__ Graph graph) {
  Shared& shared = shared_memory<Shared>();
  const int warp = warp_in_block();
  if (threadIdx.x == 0) shared.prepare();
  __syncthreads();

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
