// The factorisation of a square of blocks by one thread block, a warp to each row of blocks.
//
// The warps run a relay. While one factors its diagonal block, those below bring their blocks of
// that column up to date, and solve them a quarter behind it. The next warp has kept its own diagonal
// block current, so it takes over at once.
#include "_tiles/matrix.cuh"
#include "_tiles/products.cuh"
#include "_tiles/scales.cuh"
#include "_tiles/triangle.cuh"

constexpr int kColumnBarrier = 1;        // a column's blocks are all packed
constexpr int kFirstQuarterBarrier = 2;  // and the next three: a quarter of the triangle is recorded
constexpr int kNoFailure = 0x7fffffff;

// Runs this warp's leg, and returns the factor of its diagonal block. `Row` provides:
//   first_column       the first packed column still to be subtracted; negative ones lie left of the square
//   fetch(column)      starts to read this warp's block, and prepare(block, column) finishes
//   slot(row, column)  where a packed block of the factor is kept, in shared memory
//   triangle(column)   where a diagonal block's factor is kept; two columns in turn may share one
//   keep(column, block, packed)  takes a finished block
template <class Row> Block run_relay(Row& row, Block diagonal, int warp, int warps) {
  decltype(row.fetch(0)) upcoming = {};
  if (warp > 0) upcoming = row.fetch(0);
  for (int column = 0; column < warp; ++column) {
    Block block = row.prepare(upcoming, column);
    if (column + 1 < warp) upcoming = row.fetch(column + 1);
#pragma unroll 2
    for (int k = row.first_column; k < column; ++k)
      block -= unbiased(product(load_left(row.slot(warp, k)), load_right(row.slot(column, k))));

    block = substitute(block, row.triangle(column), [&](int quarter) {
      arrive_and_wait(kFirstQuarterBarrier + quarter, warps - column);
    });
    const Packed packed = pack(block);
    store_packed(row.slot(warp, column), packed);
    diagonal -= unbiased(square(packed));
    row.keep(column, block, packed);

    const int warps_below = warps - column - 1;
    if (column + 1 < warp) arrive_and_wait(kColumnBarrier, warps_below);
    else if (warps_below > 1) arrive(kColumnBarrier, warps_below);
  }
  return factor(diagonal, row.triangle(warp), [&](int quarter) {
    if (warp + 1 < warps) arrive(kFirstQuarterBarrier + quarter, warps - warp);
  });
}

// Lowers `failure`, in shared memory, to the order of each minor whose pivot failed in this diagonal block.
inline void note_failures(int& failure, const Block& diagonal, int block_row) {
  for_each_entry([&](int r, int c) {
    const bool failed = on_diagonal(r, c) && !(diagonal.at[r][c] > 0);
    if (failed) atomicMin(&failure, block_row * kBlock + patch_row() + r + 1);
  });
}

// Stores a diagonal block of the factor, and zeros to its right up to the block column `end`.
inline void store_from_diagonal(const BlockRow& l, int block_row, const Block& diagonal, int end) {
  Block block = diagonal;
#pragma unroll 1
  for (int column = block_row; column < end; ++column, block = {}) l.store(column, block);
}
