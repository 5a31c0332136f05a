// The warp that draws a thread block's tasks, and fills the ring with what other tasks have made.
#include "linalg/_cholesky/crew.cuh"

// Sends a stage for every kStep slabs from `first` to `end`, each as soon as two rows of tiles have finished them.
template <int kStep, class Fill>
void send_slabs(Cursor& cursor, const Counter& one, const Counter& other, int first, int end, Fill fill) {
  for (int slab = first; slab < end;) {
    const int ready = min(end, await_both(one, other, slab + kStep));
#pragma unroll 1
    for (; slab + kStep <= ready; slab += kStep, cursor.advance()) {
      cursor.claim();
      fill(cursor.stage(), slab - first);
      cursor.send();
    }
  }
}

inline void feed_task(const Graph& graph, Task task, Cursor& cursor) {
  const Counter& own = graph.finished_slabs(task.matrix, task.row);
  const Counter& above = graph.finished_slabs(task.matrix, task.column);
  const Slab *left = graph.row_slabs(task.matrix, task.row), *right = graph.row_slabs(task.matrix, task.column);
  send_slabs<kStepSlabs>(cursor, own, above, 0, task.first_slab(), [&](Stage& stage, int slab) {
    cursor.copy(stage.left, left + slab, kStepSlabs);
    if (!task.is_diagonal()) cursor.copy(stage.right, right + slab, kStepSlabs);
  });
  if (task.is_diagonal()) return;

  // A column's triangle and the next row are neighbours in the diagonal tile.
  const Slot* diagonal = graph.diagonal_slots(task.matrix, task.column);
  send_slabs<1>(cursor, above, above, task.first_slab(), task.end_slab(), [&](Stage& stage, int column) {
    const int next_row_slots = column + 1 < kTileBlocks ? column + 1 : 0;
    cursor.copy(stage.diagonal, row_of(diagonal, column) + column, 1 + next_row_slots);
  });
}

inline void feed(const Graph& graph, Shared& shared) {
  Cursor cursor{shared.ring};
  for (int round = 0;; ++round) {
    const Task task = uniform(graph.task_for(draw_ticket(*graph.tickets)));
    if (lane() == 0) shared.tasks[round % 2] = task;
    arrive<kTaskBarrier>(kTileBlocks + 1);
    if (!task.exists()) return await_small_copies();
    feed_task(graph, task, cursor);
    shared.written[kTileBlocks - 2].await_end_of(round);  // a task drawn earlier would wait here while others are idle
  }
}
