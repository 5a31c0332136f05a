// A worker's part in a task of the tile graph: 16 rows of its long product, then its turns in shared memory.
#include "_tiles/update.cuh"
#include "linalg/_cholesky/crew.cuh"

class Worker {
 public:
  Worker(const Graph& graph, Shared& shared, Task task, int warp)
      : graph(graph), shared(shared), task(task), warp(warp), player{warp, kTileBlocks} {}

  void run(Cursor& cursor) const {
    load_scaled();
    subtract_rows(own_slots(), own_columns(), cursor, task.first_slab() / kStepSlabs, task.is_diagonal(), warp);
    arrive(kWakeBarrier, kTileBlocks + 1);
    arrive_and_wait(kTileBarrier, kTileBlocks);
    if (task.is_diagonal()) factor();
    else solve(cursor);
  }

 private:
  const Graph& graph;
  Shared& shared;
  const Task task;
  const int warp;
  const Player player;

  Slot* tile_row(int row) const { return shared.tile + row * kTileBlocks; }
  Slot* own_slots() const { return task.is_diagonal() ? row_of(shared.tile, warp) : tile_row(warp); }
  int own_columns() const { return task.is_diagonal() ? warp + 1 : kTileBlocks; }

  void load_scaled() const {
    const int n = graph.problem.n, top = task.row * kTile + warp * kBlock;
    const int index = (threadIdx.x < kTile ? task.row : task.column) * kTile + threadIdx.x % kTile;
    const Real diagonal_entry = index < n ? *graph.diagonal.matrix(task.matrix, n).address(index, index) : 1;
    start_copying_blocks(own_slots(), graph.problem.a.matrix(task.matrix, n), top, task.column * kTile, own_columns());
    shared.scales[threadIdx.x] = scale_for(diagonal_entry);
    await_small_copies();
    arrive_and_wait(kStartBarrier, kTileBlocks + 1);
    scale_blocks(own_slots(), own_columns(), n - top, task.is_diagonal(), shared.scales + warp * kBlock, shared.scales + kTile);
  }

  Destination destination() const {
    const Matrix l = graph.problem.l.matrix(task.matrix, graph.problem.n);
    return {l, task.row * kTile, task.column * kTile, shared.trays + warp};
  }

  // Each stage has one column's triangle, and then the diagonal tile's row for the next.
  void solve(Cursor& cursor) const {
    const Destination l = destination();
    const int first = 2 * player.pair(), block_row = first + lane() / kBlock;
    const Real scale = shared.scales[first * kBlock + lane()];
    Slab* slabs = graph.row_slabs(task.matrix, task.row) + task.first_slab();
#pragma unroll 1
    for (int column = 0; column < kTileBlocks; ++column, cursor.advance()) {
      const Slot* above = cursor.stage().diagonal;
      cursor.await();
      if (column % 2 != player.team()) {
        if (column + 1 < kTileBlocks) update_column<false>(player, {tile_row(first), tile_row(first + 1)}, above + 1, column + 1);
        cursor.hand_back_at_once();
        continue;
      }
      Slot& slot = tile_row(block_row)[column];
      Row row = slot.get_row();
      substitute(row, above->as<Triangle>(), [](int) {});
      const PackedRow packed = pack(row);
      __syncwarp();
      store_packed(slot, packed);
      player.end_turn(column, kTileBlocks);

      store_packed(slabs[column].blocks[block_row], packed);
      arrive_as_warp(shared.written[column]);
      cursor.hand_back_at_once();
      l.store(row, first, 2, column, scale);
    }
  }

  void factor() const {
    const Square square = {shared.tile, shared.scales, min(kTileBlocks, divide_up(graph.problem.n, kBlock) - task.first_slab()), shared.failure};
    Slot* shared_out = graph.diagonal_slots(task.matrix, task.row);
    square.factor_into(destination(), player, [&](int column, int number, const PackedRow& packed) {
      if (number >= 0) store_packed(shared_out[number], packed);
      if (player.pair() == 0) row_of(shared_out, column)[column].copy_from(row_of(shared.tile, column)[column]);
      arrive_as_warp(shared.written[column]);
    });
    for (int column = square.side; column < kTileBlocks; ++column)
      if (column % 2 == player.team()) arrive_as_warp(shared.written[column]);
  }
};
