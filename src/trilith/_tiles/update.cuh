// The long product of a left-looking tile graph: a tile less the product of two rows of packed tiles.
#include "_tiles/low_squares.cuh"
#include "_tiles/ring.cuh"

#if TILE_BLOCKS == 8 && REAL_BITS == 32
#include "_tiles/product_by_warpgroups.cuh"
#else
#include "_tiles/product_by_warps.cuh"
#endif

constexpr int kSettledTogether = 16 / sizeof(Real);  // blocks, whose loads then overlap

// Products gather in a partial sum, which is settled from time to time so that rounding errors
// do not grow with the row's length. It is settled more often at first: in a kernel matrix the first
// columns cancel nearly all of an entry, and later terms are best rounded against the small rest.
inline int steps_to_settle_after(int steps_done) {
  return sizeof(Real) == 4 ? min(max(3 * steps_done, 2), 64) : min(max(steps_done, 1), 16);
}

// A warp's first `blocks` slots -= left * right^T, for the next `steps` stages. On the diagonal the two are the same.
inline void subtract_rows(Slot* slots, int blocks, Cursor& cursor, int steps, bool is_diagonal, int warp) {
  if (steps == 0) return;
  RowProduct rows(cursor.ring, warp, is_diagonal);
  for (int done = 0, count; done < steps; done += count) {
    count = FAST ? steps : min(steps - done, steps_to_settle_after(done));
    Strip sum = rows.sum(cursor, count);
    UNROLLED for (int first = 0; first < kTileBlocks; first += kSettledTogether) {
      if (first >= blocks) break;
      Block rest[kSettledTogether];
      UNROLLED for (int i = 0; i < kSettledTogether; ++i) rest[i] = slots[min(first + i, blocks - 1)].get();
      UNROLLED for (int i = 0; i < kSettledTogether; ++i) {
        rest[i] -= unbiased(sum.blocks[first + i]);
        slots[first + i].put(rest[i], first + i < blocks);
      }
    }
  }
  const LowSquares low_squares = rows.finish();
  if (is_diagonal) low_squares.subtract_from(slots[blocks - 1]);
}
