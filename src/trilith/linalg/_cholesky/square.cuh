// The factorisation of a square of blocks in shared memory, by one thread block.
//
// The pairs of blocks start at the diagonal, so a team's first warp always factors. It also solves the block that the
// next diagonal block depends on. The others follow a quarter of the triangle behind it.
#include "_tiles/transfer.cuh"
#include "_tiles/turns.cuh"

constexpr int kFirstQuarterBarrier = kTurnBarriersEnd;  // and the next three: a quarter of the triangle is recorded
constexpr int kTeamBarrier = kFirstQuarterBarrier + kQuarters;  // and the next
constexpr int kSquareBarriersEnd = kTeamBarrier + 2;
constexpr int kNoFailure = 0x7fffffff;

// The lower triangle's slots, row by row.
template <class Slots> Slots* row_of(Slots* triangle, int row) { return triangle + row * (row + 1) / 2; }

struct Square {
  Slot* slots;
  const Real* scales;
  int side;      // in blocks
  int& failure;  // in shared memory: lowered to the order of each minor whose pivot fails

  // A warp calls `share(column, its lane's slot or -1, packed row)` in each of its turns,
  // once the triangle and the row are in shared memory.
  template <class Share> void factor_into(const Destination& l, Player player, Share share) const {
#pragma unroll 1
    for (int column = player.team(); column < side; column += 2) {
      if (column > 1) arrive_and_wait(kTeamBarrier + player.team(), player.warps / 2);  // its rows were a team-mate's
      const int first = column + 2 * player.pair();
      if (first < side) {
        take_turn(l, player, column, first, share);
      } else {
        if (column > 0) player.await_turn(column);
        player.end_turn(column, side), share(column, -1, {});
      }
    }
  }

 private:
  template <class Share> void take_turn(const Destination& l, Player player, int column, int first, Share share) const {
    const int last = min(first + 1, side - 1), block_row = first + lane() / kBlock, solvers = (side - column + 1) / 2;
    Slot *const rows[2] = {row_of(slots, first), row_of(slots, last)}, *above = row_of(slots, column);
    Slot& slot = (lane() < kBlock ? rows[0] : rows[1])[column];
    Triangle& triangle = above[column].as<Triangle>();
    const Real scale = scales[min(block_row, last) * kBlock + own_row()];
    Row row;
    Real pivot;
    if (first == column) {
      if (column > 0) update_column<true>(player, rows, above, column);
      row = slot.get_row();
      pivot = factor(row, slot.at(own_row(), own_row()), triangle, [&](int quarter) { arrive(kFirstQuarterBarrier + quarter, solvers); });
    } else {
      if (column > 0) update_column<false>(player, rows, above, column);
      row = slot.get_row();
      substitute(row, triangle, [&](int quarter) { arrive_and_wait(kFirstQuarterBarrier + quarter, solvers); });
    }
    const PackedRow packed = pack(row);
    const bool is_below = column < block_row && block_row <= last;
    if (is_below) store_packed(slot, packed);
    player.end_turn(column, side);

    if (first == column) {
      const Real root = root_from_reciprocal(pivot, reciprocal_root(pivot));
      if (lane() < kBlock && !(root > 0)) atomicMin(&failure, l.left + column * kBlock + lane() + 1);
      finish_at_diagonal(row, root);
    }
    share(column, is_below ? int(&slot - slots) : -1, packed);
    l.store(row, first, last - first + 1, column, scale);
  }
};

// A warp's share of the zeros above a square's diagonal blocks, along whichever lines are contiguous.
inline void clear_above(const Matrix& l, int corner, int side, int warp) {
  const int own = corner + warp * kBlock;
  const bool by_rows = l.is_row_major();
  (by_rows ? l : l.transposed()).clear(own, by_rows ? own + kBlock : corner, (by_rows ? side - 1 - warp : warp) * kBlock);
}
