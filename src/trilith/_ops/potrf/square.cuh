// The factorisation of a square of blocks in shared memory, by one thread block.
//
// The pairs of blocks start at the diagonal, so a team's first warp always factors. It also solves the block that the
// next diagonal block depends on. The others follow a third of the triangle behind it.
//
// Products on the diagonal must keep low * low, a sum of squares without which every pivot would be too large. Those
// near it keep it too: where rows have equal entries, as Brownian motion's do, their roundings must cancel.
#include "_kernels/panel.cuh"
#include "_kernels/view.cuh"

struct CholeskyProblem { FIELDS_OF(CholeskyProblem, a, l, info, batch, n); };

// A warp starts a cp.async of so many blocks in a row, as far as the matrix has them.
inline void start_copying_blocks(Slot* slots, int blocks, const View& matrix, int top, int left) {
  matrix.for_each_in_strip(top, left, blocks * kBlock, [&](int row, int first, int column, const auto* unit) {
    cp_async(&slots[first / kBlock + column / kBlock].at(row, column % kBlock), unit);
  });
}

// A row of blocks of A to that of S A S, given its rows' and its columns' scales. The product of two could overflow.
// Past the first `rows`, it becomes the identity's.
inline void pad_and_scale(Slot* slots, int blocks, int rows, bool ends_on_diagonal, const Real* row_scales,
                          const Real* column_scales) {
#pragma unroll 1
  for (int column = 0; rows < kBlock && column < blocks; ++column) {
    Fragment block = slots[column].get();
    for_each_entry([&](int r, int c) {
      if (fragment_row(r) >= rows) block.at[r][c] = ends_on_diagonal && column == blocks - 1 && on_diagonal(r, c);
    });
    slots[column].put(block);
  }
  const Real own[2] = {row_scales[fragment_row(0)], row_scales[fragment_row(1)]};
#pragma unroll 2
  for (int column = 0; column < blocks; ++column) {
    Fragment block = slots[column].get();
    for_each_entry([&](int r, int c) {
      const auto pair = reinterpret_cast<const Vector<2>&>(column_scales[column * kBlock + fragment_column(c / 2 * 2)]);
      block.at[r][c] = block.at[r][c] * own[r] * pair.at[c % 2];
    });
    slots[column].put(block);
  }
}

// How a warp stores to the tile of the result that starts at (top, left).
struct Destination {
  View matrix;
  int top, left;
  Slot* staging;  // this warp's own

  // Stores the scaled rows of one or two blocks, given the first one's place in the tile.
  void store(Row row, Real row_scale, int block_row, int blocks, int column) const {
    const int first_row = top + block_row * kBlock, first_column = left + column * kBlock;
    const int rows = min(blocks * kBlock, matrix.rows - first_row), columns = matrix.columns - first_column;
    UNROLLED for (Real& entry : row.at) entry *= inverse_of(row_scale);
    const int stride = matrix.column_stride;  // in 32 bits, each address takes one instruction
    if (matrix.is_row_major() || columns < kBlock || stride != matrix.column_stride)
      return store_by_rows(row, matrix.address(first_row, first_column), rows, columns);
    Real* entry = matrix.address(first_row + lane(), first_column);
    UNROLLED for (int k = 0; k < kBlock; ++k, entry += stride)
      if (lane() < rows) store_streamed(entry, row.at[k]);
  }

  // Neighbouring lanes should touch neighbouring addresses, so here they take a column each.
  void store_by_rows(const Row& row, Real* corner, int rows, int columns) const {
    const int row_offset = lane() / kBlock, column = lane() % kBlock;
    Real* entry = corner + row_offset * matrix.row_stride + column * matrix.column_stride;
#pragma unroll 1
    for (int first = 0; first < rows; first += kBlock) {
      __syncwarp();
      if (lane() / kBlock == first / kBlock) staging->put_row(row);
      __syncwarp();
      const int own_rows = column < columns ? rows - first - row_offset : 0;
      UNROLLED for (int i = 0; i < kBlock; i += 2, entry += 2 * matrix.row_stride)
        if (i < own_rows) store_streamed(entry, staging->at(i + row_offset, column));
    }
  }
};

constexpr int kNoFailure = 0x7fffffff;

// Each row of blocks has room for kRoom more before its first. `leading` of those hold finished blocks, whose products
// are still to be subtracted.
template <int kRoom> struct Square {
  Slot* slots;
  unsigned char* forms;  // one for each slot
  const Real* scales;
  int side;      // in blocks
  int& failure;  // in shared memory: lowered to the order of each minor whose pivot fails
  int leading = 0;

  static int place_of(int row, int column) { return row_start(row) + kRoom * (row + 1) + column; }

  // A lane calls `share_row(its block's row, column, packed row)` for each row below a diagonal block. Its warp then
  // calls `share_column(column)`, in each of its team's turns, once the triangle is in shared memory. To bring the last
  // of the leading columns counts as a turn of the second team.
  template <class ShareRow, class ShareColumn>
  void factor_into(const Destination& l, PingPong pingpong, ShareRow share_row, ShareColumn share_column) const {
    bool has_floats = false;
#pragma unroll 1
    for (int column = pingpong.team(); column < side; column += 2) {
      // Two columns ago, this warp's rows were a team-mate's.
      if (column > (leading ? 0 : 1)) bar_sync_either<kTeamBarrier>(pingpong.team(), pingpong.warps / 2);
      const int first = column + 2 * pingpong.pair();
      if (first < side) {
        take_turn(l, pingpong, column, first, has_floats, share_row, share_column);
      } else {
        if (leading + column > 0) pingpong.await_turn();
        pingpong.end_turn(column, side), share_column(column);
      }
    }
  }

 private:
  BlockRow row_at(int row) const { return {slots + place_of(row, -leading), forms + place_of(row, -leading)}; }

  template <class ShareRow, class ShareColumn>
  void take_turn(const Destination& l, PingPong pingpong, int column, int first, bool& has_floats, ShareRow share_row,
                 ShareColumn share_column) const {
    const int last = min(first + 1, side - 1), block_row = first + lane() / kBlock;
    const int warps = 1 + (side - column - 1) / 2, place = place_of(min(block_row, last), column);
    const bool is_below = column < block_row && block_row <= last;
    Slot &slot = slots[place], &diagonal = slots[place_of(column, column)];
    const Real scale = scales[min(block_row, last) * kBlock + own_row()];

    using Update = ColumnUpdate<ScaledUnits, true>;
    if (leading + column > 0)
      Update{pingpong, {row_at(first), row_at(last)}, row_at(column), leading + column}.run(has_floats);
    Row row = slot.get_row();
    Real pivot = 1;
    if (first == column)
      pivot = factor(row, diagonal, [&](auto third) { bar_arrive<kThirdBarrier + third.kValue>(warps); });
    else
      substitute(row, diagonal.as<Triangle>(), [&](auto third) { bar_sync<kThirdBarrier + third.kValue>(warps); });
    const PackedRow packed = pack(row, kScaledUnit, may_be_large(scale), is_below);
    if (is_below) store_packed(slot, packed);
    if (IS_SPLIT && is_below && own_row() == 0) forms[place] = packed.form;
    pingpong.end_turn(column, side);

    if (is_below) share_row(block_row, column, packed);
    const Real root = root_from_reciprocal(pivot, reciprocal_root(pivot));
    if (lane() < kBlock && !(root > 0)) atomicMin(&failure, l.left + column * kBlock + lane() + 1);
    share_column(column);
    if (first == column)
      UNROLLED for (int k = 0; k < kBlock; ++k) row.at[k] = k < lane() ? row.at[k] : k == lane() ? root : 0;
    l.store(row, scale, first, last - first + 1, column);
  }
};

// Zeroes one line of blocks above a square's diagonal: a row or a column, whichever is contiguous.
inline void clear_above(const View& l, int corner, int side, int line) {
  const bool by_rows = l.is_row_major();
  const int first = by_rows ? line + 1 : 0, end = by_rows ? side : line;
  (by_rows ? l : l.transposed()).clear(corner + line * kBlock, corner + first * kBlock, (end - first) * kBlock);
}
