// Matrices of any size, in one launch: a left-looking graph of 64x64 tiles, a thread block to a task.
//
// A task subtracts from its tile the products of the finished tiles to its left, then solves it against the
// diagonal tile above. The task just below the diagonal goes on to factor the next diagonal tile, which
// keeps the critical path to one hand-off a column. A task of its own has prepared that tile meanwhile.
#include "_tiles/update.cuh"
#include "linalg/_cholesky/arguments.cuh"
#include "linalg/_cholesky/relay.cuh"

struct RowCounters {
  Counter done;      // tiles of this row that are finished, from the left
  Counter prepared;  // 1 once the diagonal tile lacks only its neighbour's update
};

struct Graph {
  Problem problem;
  Batch diagonal;    // matrices with the diagonal of `a`, which no task overwrites
  Slab* packed;      // each matrix's lower tiles, row by row
  Counter* tickets;  // each matrix's RowCounters follow it
  Index group;       // matrices that are factored together; the next group follows when these are under way

  RowCounters* row_counters() const { return reinterpret_cast<RowCounters*>(tickets + 1); }
};

struct Shared {
  union {
    Ring ring;
    Slab slabs[2 * kTileBlocks];  // the task's own tile, then a diagonal tile
  };
  Real row_scales[kTile], column_scales[kTile];
  int mailbox[2];
  int failure;

  Slab* own_tile() { return slabs; }
  Slab* diagonal_tile() { return slabs + kTileBlocks; }
};

inline Index triangular(int side) { return Index(side) * (side + 1) / 2; }
inline Triangle& triangle_in(Slab* tile, int column) { return *tile[column].blocks[column].as<Triangle>(); }

struct Task {
  int matrix, row, column;
};

// Tasks go column by column, and the matrices of a group take turns at each. The first task of
// column j prepares diagonal tile j + 1; the others are the tiles below diagonal tile j.
inline Task task_for(int ticket, int tiles, int batch, int group) {
  const int tasks = triangular(tiles);
  const int first_matrix = ticket / tasks / group * group, members = min(group, batch - first_matrix);
  const int in_group = ticket - first_matrix * tasks;
  const int matrix = uniform(first_matrix + in_group % members);

  int place = uniform(in_group / members - 1), column = 0;
  if (place < 0) return {matrix, 0, 0};
  while (place >= tiles - column) place -= tiles - column++;
  if (place == 0) return {matrix, column + 1, column + 1};
  return {matrix, column + place, column};
}

// A warp's row of a diagonal tile, for the relay. Its prepared blocks wait where their packed factors will go.
struct DiagonalRow {
  int first_column;
  Shared& shared;
  Slab* tile;
  BlockRow l;
  RowScales scales;
  int warp, first_block;

  Block fetch(int column) const { return tile[column].blocks[warp].get(); }
  Block prepare(const Block& block, int) const { return block; }
  Slot& slot(int row, int column) const { return shared.diagonal_tile()[column].blocks[row]; }
  Triangle& triangle(int column) const { return triangle_in(shared.diagonal_tile(), column); }

  void keep(int column, const Block& block, const Packed& packed) const {
    store_packed(tile[column].blocks[warp], packed);
    l.store(first_block + column, scales.unscale(block));
  }
};

// One warp's part in a task.
class Worker {
 public:
  Worker(const Graph& graph, Shared& shared, Task task, int tiles)
      : graph(graph), shared(shared), task(task), tiles(tiles), warp(warp_in_block()) {}

  void run() {
    Strip strip = load_scaled();
    Block diagonal = {};
    if (task.row == task.column) {
      prepare_diagonal(strip);
      if (task.row > 0) return;
      diagonal = prepared_diagonal_block();
    } else {
      diagonal = update_and_solve(strip);
    }
    if (task.row <= task.column + 1) factor_diagonal(diagonal);
    if (task.row > task.column) store_with_mirrored_zeros(strip);  // last, since no task waits for it
  }

 private:
  const Graph& graph;
  Shared& shared;
  const Task task;
  const int tiles, warp;

  Matrix matrix_of(const Batch& batch) const { return batch.matrix(task.matrix, graph.problem.n); }
  BlockRow block_row_of(const Batch& batch, int row) const { return {matrix_of(batch), row * kTileBlocks + warp}; }
  RowCounters& counters(int row) const { return graph.row_counters()[task.matrix * tiles + row]; }
  RowScales row_scales() const { return RowScales(shared.row_scales + warp * kBlock); }
  TileRow tile_row(int row) const { return {packed_tile(row, 0), {&counters(row).done}}; }

  Slab* packed_tile(int row, int column) const {
    return graph.packed + (task.matrix * triangular(tiles) + triangular(row) + column) * kTileBlocks;
  }

  Block prepared_diagonal_block() const { return packed_tile(task.row, task.row)[warp].blocks[warp].get(); }

  Strip load_scaled() const {
    const bool takes_row = threadIdx.x < kTile;
    const int index = (takes_row ? task.row : task.column) * kTile + threadIdx.x % kTile;
    const Real diagonal_entry = matrix_of(graph.diagonal).entry(index, index);

    const BlockRow a = block_row_of(graph.problem.a, task.row);
    const int first_column = task.column * kTileBlocks;
    Fetched fetched[kTileBlocks] = {};
    UNROLLED for (int column = 0; column < kTileBlocks; ++column)
      if (task.row > task.column || column <= warp) fetched[column] = a.fetch(first_column + column);

    (takes_row ? shared.row_scales : shared.column_scales)[threadIdx.x % kTile] = scale_for(diagonal_entry);
    if (threadIdx.x == 0) shared.failure = kNoFailure;
    __syncthreads();
    Strip strip;
    UNROLLED for (int column = 0; column < kTileBlocks; ++column) {
      const Block block = a.sorted(fetched[column], first_column + column);
      strip.blocks[column] = row_scales().scale(block, shared.column_scales + column * kBlock);
    }
    return strip;
  }

  void prepare_diagonal(Strip& strip) const {
    TileRow row = tile_row(task.row);
    subtract_rows<true>(strip, row, row, task.row - 1, warp, shared.ring, shared.mailbox);
    UNROLLED for (int column = 0; column < kTileBlocks; ++column) {
      if (column <= warp) packed_tile(task.row, task.row)[column].blocks[warp].put(strip.blocks[column]);
    }
    if (task.row > 0) announce(counters(task.row).prepared, 1);
  }

  // Finishes a tile below the diagonal. If the row's diagonal tile is next, returns this warp's
  // diagonal block of it, up to date.
  Block update_and_solve(Strip& strip) const {
    TileRow own = tile_row(task.row), above = tile_row(task.column);
    subtract_rows<false>(strip, own, above, task.column, warp, shared.ring, shared.mailbox);

    const bool diagonal_is_next = task.row == task.column + 1;
    Watch prepared{&counters(task.row).prepared};
    await_both(above.done, task.column + 1, prepared, diagonal_is_next, shared.mailbox);
    copy_diagonal_tile_async(shared.diagonal_tile(), packed_tile(task.column, task.column));
    close_copy_group();
    Block diagonal = {};
    if (diagonal_is_next) diagonal = prepared_diagonal_block();
    wait_for_copy_groups<0>();
    __syncthreads();

    solve(strip, [&](int column, const Packed& packed) {
      store_packed(packed_tile(task.row, task.column)[column].blocks[warp], packed);
      if (!diagonal_is_next) return;
      store_packed(shared.own_tile()[column].blocks[warp], packed);
      diagonal -= unbiased(square(packed));
    });
    announce(counters(task.row).done, task.column + 1, kTileThreads - 1);  // warp 0 leads the relay
    return diagonal;
  }

  // strip = strip * L^-T for the diagonal tile in shared memory.
  template <class Keep> void solve(Strip& strip, Keep keep) const {
    Slab* above = shared.diagonal_tile();
    UNROLLED for (int column = 0; column < kTileBlocks; ++column) {
      strip.blocks[column] = substitute(strip.blocks[column], triangle_in(above, column), [](int) {});
      const Packed packed = pack(strip.blocks[column]);
      UNROLLED for (int later = column + 1; later < kTileBlocks; ++later)
        strip.blocks[later] -= unbiased(product(packed, load_right(above[column].blocks[later])));
      keep(column, packed);
    }
  }

  void factor_diagonal(Block diagonal) const {
    Slab* tile = packed_tile(task.row, task.row);
    const int first_block = task.row * kTileBlocks, first_column = task.row > 0 ? -kTileBlocks : 0;
    const BlockRow l = block_row_of(graph.problem.l, task.row);
    DiagonalRow row{first_column, shared, tile, l, row_scales(), warp, first_block};
    diagonal = run_relay(row, diagonal, warp, kTileBlocks);
    tile[warp].blocks[warp].put(row.slot(warp, warp).get());
    note_failures(shared.failure, diagonal, first_block + warp);

    __syncthreads();
    if (threadIdx.x == 0) {
      report_failure();
      store_release(&counters(task.row).done.value, task.row + 1);
    }
    store_from_diagonal(l, first_block + warp, row.scales.unscale(diagonal), first_block + kTileBlocks);
  }

  // A matrix's diagonal tiles are factored in order, so the first failure reported is the first of all.
  void report_failure() const {
    int& info = graph.problem.info[task.matrix];
    if (task.row == 0) info = 0;
    if (shared.failure != kNoFailure && info == 0) info = shared.failure;
  }

  void store_with_mirrored_zeros(Strip& strip) const {
    const BlockRow below = block_row_of(graph.problem.l, task.row), above = block_row_of(graph.problem.l, task.column);
#pragma unroll 1
    for (int column = 0; column < kTileBlocks; ++column) {
      below.store(task.column * kTileBlocks + column, row_scales().unscale(strip.shift()));
      above.store(task.row * kTileBlocks + column, {});
    }
  }
};

extern "C" __global__ void __launch_bounds__(kTileThreads, BLOCKS_PER_SM) cholesky_tile_graph(const Graph graph) {
  Shared& shared = shared_memory<Shared>();
  const int tiles = divide_up(graph.problem.n, kTile);
  const int ticket = draw_ticket(*graph.tickets, shared.mailbox[0]);
  Worker(graph, shared, task_for(ticket, tiles, graph.problem.batch, graph.group), tiles).run();
}
