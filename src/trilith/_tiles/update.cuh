// The long product of a left-looking tile graph: a tile less the product of two rows of packed tiles.
#include "_tiles/row_product.cuh"

// Products gather in a partial sum, which is settled from time to time so that rounding errors
// do not grow with the row's length. It is settled more often at first: in a kernel matrix the first
// columns cancel nearly all of an entry, and later terms are best rounded against the small rest.
inline int steps_to_settle_after(int steps_done) {
  constexpr int kFewest = 8 / sizeof(Real), kMost = 16 * kFewest;
  return min(max(steps_done, kFewest), kMost);
}

// strip -= left * right^T for the next `steps` stages. On the diagonal, the result is what
// this warp's diagonal block has yet to lose.
inline LowSquares subtract_rows(Strip& strip, Cursor& cursor, int steps, bool is_diagonal, int warp) {
  RowProduct rows(cursor.ring, warp, is_diagonal);
  for (int done = 0, count; done < steps; done += count) {
    count = FAST ? steps : min(steps - done, steps_to_settle_after(done));
    const Strip sum = rows.sum(cursor, count);
    UNROLLED for (int column = 0; column < kTileBlocks; ++column) strip.blocks[column] -= unbiased(sum.blocks[column]);
  }
  return rows.finish();
}
