// The product of two rows of packed tiles, a stage at a time: by each warp for itself or, on Hopper, by four together.
#include "_tiles/ring.cuh"

// What products leave out on a matrix's diagonal: see `product`.
struct LowSquares {
  Real rows[2] = {};

  void add(const Slab& slab, int warp) {
#if REAL_BITS == 32 && !FAST
    const Runs<2>& runs = runs_in(slab.blocks[warp]);
    UNROLLED for (int i = 0; i < 4; ++i) rows[i % 2] = add_squares(rows[i % 2], runs.words[i % 2][kLow][i / 2][lane()]);
#endif
  }

  void subtract_from(Slot& diagonal_block) const {
    const int r = lane() % 2;
    Real sum = (r ? rows[1] : rows[0]) + from_lane(lane() ^ 1, r ? rows[0] : rows[1]);
    sum += from_lane(lane() ^ 2, sum);
    __syncwarp();
    if (lane() % 4 < 2) diagonal_block.at(patch_row(r), patch_row(r)) -= sum;
  }
};

#if TILE_BLOCKS == 8
#include "_runtime/hopper.cuh"
#endif

#if TILE_BLOCKS == 8 && REAL_BITS == 32
constexpr int kFirstWarpgroupBarrier = 14;  // and the next, the last there is

// A warp's share of the product. On the diagonal a stage has only the left row.
class RowProduct {
 public:
  RowProduct(const Ring& ring, int warp, bool is_diagonal)
      : first_left(runs_from(ring.stages[0].left->blocks[warp / 4 * 4])),
        first_right(runs_from((is_diagonal ? ring.stages[0].left : ring.stages[0].right)->blocks[0])),
        warp(warp),
        is_diagonal(is_diagonal) {
    if (warp >= 4) pass_turn();
  }

  LowSquares finish() const {
    if (warp < 4) await_turn();
    return low_squares;
  }

#if FAST
  // The sum stays in the tensor core, so a step can start before the last has ended.
  Strip sum(Cursor& cursor, int steps) {
    Terms sums = {};
    pin(sums);
    Cursor busy = cursor;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, cursor.advance()) {
      const RunsAt left = first_left + cursor.place * sizeof(Stage), right = first_right + cursor.place * sizeof(Stage);
      cursor.await();
      open_products();
      UNROLLED for (int k = 0; k < kStepSlabs; ++k) start_product(sums, left + k * sizeof(Slab), right + k * sizeof(Slab), true);
      close_products(), await_products<1>();
      if (step > 0) busy.hand_back_at_once(), busy.advance();
    }
    await_products<0>(), pin(sums), busy.hand_back_at_once();
    return as_strip(sums);
  }
#else
  // A warpgroup adds while the other one multiplies. It does all else while its own product is under way.
  Strip sum(Cursor& cursor, int steps) {
    constexpr int kToLow = sizeof(Runs<2>::words[0][kHigh]);
    Terms sums = {}, terms;
    RunsAt left = first_left + cursor.place * sizeof(Stage), right = first_right + cursor.place * sizeof(Stage);
    cursor.await();
#pragma unroll 1
    for (int to_come = steps - 1; to_come >= 0; --to_come) {
      await_turn(), open_products();
      start_product(terms, left, right + kToLow, false);
      start_product(terms, left + kToLow, right, true);
      start_product(terms, left, right, true);
      close_products(), pass_turn();

      const Cursor busy = cursor;
      if (is_diagonal) low_squares.add(*busy.stage().left, warp), finish_reading();
      cursor.advance();
      left = cursor.place ? left + sizeof(Stage) : first_left, right = cursor.place ? right + sizeof(Stage) : first_right;
      if (to_come > 0) cursor.await();

      await_products<0>(), pin(terms), busy.hand_back_at_once();
      UNROLLED for (int i = 0; i < kTile / 2; ++i) sums[i] += terms[i];
    }
    return as_strip(sums);
  }
#endif

 private:
  using Terms = float[kTile / 2];
  const RunsAt first_left, first_right;
  LowSquares low_squares;
  const int warp;
  const bool is_diagonal;

  // Left to themselves the two warpgroups fall into step, and the tensor core rests while both add.
  void await_turn() const { arrive_and_wait(kFirstWarpgroupBarrier + warp / 4, kTileBlocks); }
  void pass_turn() const { arrive(kFirstWarpgroupBarrier + 1 - warp / 4, kTileBlocks); }

  template <class Room> static RunsAt runs_from(const Room& first) { return RunsAt::groups_of(&first, sizeof first / 2); }

  static Strip as_strip(const Terms& terms) {
    Strip strip;
    UNROLLED for (int column = 0; column < kTileBlocks; ++column)
      for_each_entry([&](int r, int c) { strip.blocks[column].at[r][c] = terms[8 * column + c / 2 * 4 + 2 * r + c % 2]; });
    return strip;
  }
};

#else

// A warp's share of the product. On the diagonal a stage has only the left row.
class RowProduct {
 public:
  RowProduct(const Ring&, int warp, bool is_diagonal) : warp(warp), is_diagonal(is_diagonal) {}

  LowSquares finish() const { return low_squares; }

  Strip sum(Cursor& cursor, int steps) {
    Strip sums = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step, cursor.advance()) {
      cursor.await();
      const Slab *left = cursor.stage().left, *right = is_diagonal ? left : cursor.stage().right;
      if (is_diagonal) low_squares.add(*left, warp);
      UNROLLED for (int k = 0; k < kStepSlabs; ++k) {
        const auto own = load_left(left[k].blocks[warp]);
        UNROLLED for (int column = 0; column < kTileBlocks; ++column)
          add_product(sums.blocks[column], own, load_right(right[k].blocks[column]));
      }
      cursor.hand_back();
    }
    return sums;
  }

 private:
  LowSquares low_squares;
  const int warp;
  const bool is_diagonal;
};

#endif
