// A worker's part in a task of the tile graph: 16 rows of its long product, then its turns in shared memory.
#include "_tiles/update.cuh"
#include "linalg/_cholesky/crew.cuh"

class Worker {
 public:
  Worker(const Graph& graph, Shared& shared, Task task, int warp)
      : graph(graph), shared(shared), task(task), warp(warp), player{warp, kTileBlocks} {}

  void run(Cursor& cursor) const {
    if (task.is_diagonal()) clear_above(destination().matrix, task.row * kTile, kTileBlocks, warp);
    Strip strip = take_scaled(cursor);
    const LowSquares low_squares = subtract_rows(strip, cursor, task.first_slab() / kStepSlabs, task.is_diagonal(), warp);
    put_in_tile(strip, low_squares);
    arrive_and_wait(kResultsBarrier, kTileBlocks + 1);
    if (task.is_diagonal()) factor();
    else solve(cursor);
  }

 private:
  const Graph& graph;
  Shared& shared;
  const Task task;
  const int warp;
  const Player player;

  Strip take_scaled(Cursor& cursor) const {
    const int n = graph.problem.n, first = (threadIdx.x < kTile ? task.row : task.column) * kTile;
    cursor.await();
    shared.scales[threadIdx.x] = scale_for(first + threadIdx.x % kTile < n ? shared.diagonal_entries[threadIdx.x] : 1);
    arrive_and_wait(kStartBarrier, kTileBlocks);

    const auto pass_over = [&](int stages) {
#pragma unroll 1
      for (int i = 0; i < stages; ++i) cursor.await(), cursor.hand_back(), cursor.advance();
    };
    Strip strip;
    pass_over(warp / 2), cursor.await();
    UNROLLED for (int column = 0; column < kTileBlocks; ++column) strip.blocks[column] = cursor.stage().entries[warp % 2][column].get();
    pass_over(kTileBlocks / 2 - warp / 2);

    const int rows = n - task.row * kTile - warp * kBlock;
    UNROLLED for (int column = 0; column < kTileBlocks; ++column) {
      Block& block = strip.blocks[column];
      if (rows < kBlock) block = padded(block, rows, task.is_diagonal() && column == warp);
      block = scaled(block, shared.scales + warp * kBlock, shared.scales + kTile + column * kBlock);
    }
    return strip;
  }

  Slot* tile_row(int row) const { return task.is_diagonal() ? row_of(shared.tile, row) : shared.tile + row * kTileBlocks; }

  void put_in_tile(const Strip& strip, const LowSquares& low_squares) const {
    UNROLLED for (int column = 0; column < kTileBlocks; ++column)
      if (column <= warp || !task.is_diagonal()) tile_row(warp)[column].put(strip.blocks[column]);
    if (task.is_diagonal()) low_squares.subtract_from(tile_row(warp)[warp]);
  }

  Destination destination() const {
    const Matrix l = graph.problem.l.matrix(task.matrix, graph.problem.n);
    return {l, task.row * kTile, task.column * kTile, shared.scales, shared.trays + warp};
  }

  // Each stage has one column's triangle, and then the diagonal tile's row for the next.
  void solve(Cursor& cursor) const {
    const Destination l = destination();
    const int first = 2 * player.pair(), block_row = first + lane() / kBlock;
    Slab* slabs = graph.row_slabs(task.matrix, task.row) + task.first_slab();
#pragma unroll 1
    for (int column = 0; column < kTileBlocks; ++column, cursor.advance()) {
      const Slot* above = cursor.stage().diagonal;
      cursor.await();
      if (column % 2 != player.team()) {
        if (column + 1 < kTileBlocks) update_column(player, {tile_row(first), tile_row(first + 1)}, above + 1, column + 1, false);
        cursor.hand_back();
        continue;
      }
      Slot& slot = tile_row(block_row)[column];
      Row row = slot.get_row();
      substitute(row, above->as<Triangle>(), [](int) {});
      const PackedRow packed = pack(row);
      __syncwarp();
      store_packed(slot, packed);
      player.end_turn(column, kTileBlocks);
      cursor.hand_back();

      store_packed(slabs[column].blocks[block_row], packed);
      arrive_as_warp(shared.written[column]);
      l.store(row, first, 2, column);
    }
  }

  void factor() const {
    const Square square = {shared.tile, min(kTileBlocks, divide_up(graph.problem.n, kBlock) - task.first_slab()), shared.failure};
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
