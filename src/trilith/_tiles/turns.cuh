// How the warps of a thread block go through a tile in shared memory, a column of blocks at a time.
//
// Two teams take the columns in turn, and in a team each warp has a pair of blocks. While one team eliminates
// a column and packs it where it was, the other takes all earlier columns out of the next. So only one product
// is left to wait for.
#include "_tiles/products.cuh"
#include "_tiles/triangle.cuh"

constexpr int kTurnBarrier = 1;  // and the next, one for each team
constexpr int kTurnBarriersEnd = 3;

// A warp's place among an even number.
struct Player {
  int warp, warps;

  int team() const { return 2 * warp >= warps; }
  // The second team counts from the end, so that the two busiest warps do not share a scheduler.
  int pair() const { return team() ? warps - 1 - warp : warp; }

  bool has_turn(int column) const { return column % 2 == team(); }
  void await_turn() const { arrive_and_wait_at_either<kTurnBarrier>(team(), warps); }

  void end_turn(int column, int columns) const {
    if (column + 1 < columns) arrive_at_either<kTurnBarrier>(!team(), warps);
  }
};

// Packs rows that are in FP16's range as they are.
struct Unscaled {
  static constexpr LowByLow kLowByLow = LowByLow::kNowhere;

  PackedRow pack_solved(const Row& row, int, int) const { return pack(row); }
  Units units(int, int) const { return {}; }
};

// Brings a warp's blocks of a column after the first up to date. `rows` are its two rows of slots, which may be
// the same. `above` is the diagonal tile's row for this column, and with kStartsOnDiagonal also the first of the two.
template <bool kStartsOnDiagonal, class Packer = Unscaled>
void update_column(Player player, Slot* const (&rows)[2], const Slot* above, int column, Packer packer = {}) {
  Block blocks[2] = {rows[0][column].get(), rows[1][column].get()};
  // On a square's diagonal, low * low is a sum of squares. Without it every pivot would be too large.
  constexpr LowByLow kInFirst = kStartsOnDiagonal ? LowByLow::kOnDiagonal : Packer::kLowByLow;
  const auto subtract = [&](int k) {
    const Packed right = load_right(above[k]), first = load_left(rows[0][k]), second = load_left(rows[1][k]);
    blocks[0] -= unbiased(product(first, right, kInFirst)) * packer.units(2 * player.pair(), k);
    blocks[1] -= unbiased(product(second, right, Packer::kLowByLow)) * packer.units(2 * player.pair() + 1, k);
  };
#pragma unroll 1
  for (int k = 0; k < column - 1; ++k) subtract(k);
  player.await_turn();
  subtract(column - 1);
  rows[1][column].put(blocks[1]), rows[0][column].put(blocks[0]);
  __syncwarp();
}
