// Products of blocks on tensor cores, as accurate as the element type.
#include "_tiles/block.cuh"

#if REAL_BITS == 64

// A block as an operand of products. FP64 tensor cores take it as it is.
using Packed = Block;

inline Packed pack(const Block& block) { return block; }

// A column of the patch at a time: the left operand needs its two rows in neighbouring registers.
inline void store_packed(Slot& slot, const Packed& packed) {
  UNROLLED for (int c = 0; c < 4; ++c) slot.as<Vector<2>>()[c * kWarp + lane()] = {packed.at[0][c], packed.at[1][c]};
}

inline Packed load_left(const Slot& slot) {
  Packed packed;
  UNROLLED for (int c = 0; c < 4; ++c) {
    const Vector<2> column = slot.as<Vector<2>>()[c * kWarp + lane()];
    packed.at[0][c] = column.at[0], packed.at[1][c] = column.at[1];
  }
  return packed;
}

inline Packed load_right(const Slot& slot) { return load_left(slot); }

// sum += a * b^T
inline void add_product(Block& sum, const Packed& a, const Packed& b) { multiply_add(sum, a.at, b.at); }

inline Block product(const Packed& a, const Packed& b) {
  Block sum = {};
  add_product(sum, a, b);
  return sum;
}

inline Block square(const Packed& a) { return product(a, a); }

inline Block unbiased(const Block& sum) { return sum; }

#else

// A block as an operand of products: the sum of two FP16 planes. Its entries must be below 2^16.
struct Packed {
  unsigned high[2][2], low[2][2];
};

inline Packed pack(const Block& block) {
  Packed planes;
  for_each_entry([&](int r, int c) {
    if (c % 2 == 0) split_pair(block.at[r][c], block.at[r][c + 1], planes.high[r][c / 2], planes.low[r][c / 2]);
  });
  return planes;
}

// The run of a slot that holds one word of every lane.
inline int run_of(int plane, int r, int pair) { return (plane * 4 + r * 2 + pair) * kWarp; }

inline void store_packed(Slot& slot, const Packed& planes) {
  unsigned* words = slot.as<unsigned>() + lane();
  UNROLLED for (int r = 0; r < 2; ++r)
    UNROLLED for (int pair = 0; pair < 2; ++pair) {
      words[run_of(0, r, pair)] = planes.high[r][pair];
      words[run_of(1, r, pair)] = planes.low[r][pair];
    }
}

// The two loads give the same values, from shared memory. Each fills the registers in the order
// that its side of a product takes them; in the other order every product would first copy them.
inline Packed load_left(const Slot& slot) {
  Packed planes;
  const int r = lane() / 8 % 2, pair = lane() / 16;
  auto &high = planes.high, &low = planes.low;
  load_four_runs(high[0][0], high[1][0], high[0][1], high[1][1], slot.as<unsigned>() + run_of(0, r, pair));
  load_four_runs(low[0][0], low[1][0], low[0][1], low[1][1], slot.as<unsigned>() + run_of(1, r, pair));
  return planes;
}

inline Packed load_right(const Slot& slot) {
  Packed planes;
  const int r = lane() / 16, pair = lane() / 8 % 2;
  auto &high = planes.high, &low = planes.low;
  load_four_runs(high[0][0], high[0][1], high[1][0], high[1][1], slot.as<unsigned>() + run_of(0, r, pair));
  load_four_runs(low[0][0], low[0][1], low[1][0], low[1][1], slot.as<unsigned>() + run_of(1, r, pair));
  return planes;
}

// small + a * b^T, less the product of the low planes. The tensor core truncates each time it adds,
// so the large terms go last, and longer sums are made outside it.
inline Block product(const Packed& a, const Packed& b, Block small = {}) {
  multiply_add(small, a.high, b.low);
  multiply_add(small, a.low, b.high);
  multiply_add(small, a.high, b.high);
  return small;
}

// sum += a * b^T
inline void add_product(Block& sum, const Packed& a, const Packed& b) { sum += product(a, b); }

// a * a^T. Elsewhere low * low is noise, but on the diagonal it is a sum of squares: to leave it
// out would raise every pivot, and with them the log-determinant.
inline Block square(const Packed& a) {
  Block low_squares = {};
  multiply_add(low_squares, a.low, a.low);
  for_each_entry([&](int r, int c) {
    if (!on_diagonal(r, c)) low_squares.at[r][c] = 0;
  });
  return product(a, a, low_squares);
}

// Truncation leaves products half a last place too small on average, which would act as jitter. Adding the
// last bit once more gives that back, to a product or to a sum of them, and leaves short exact values alone.
inline Block unbiased(Block sum) {
  for_each_entry([&](int r, int c) {
    const float without_last_bit = __int_as_float(__float_as_int(sum.at[r][c]) & ~1);
    sum.at[r][c] = fma(2.0f, sum.at[r][c], -without_last_bit);
  });
  return sum;
}

#endif
