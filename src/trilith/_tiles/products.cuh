// Products of blocks on tensor cores, as accurate as the element type.
#include "_tiles/block.cuh"

// Where a product of FP32 blocks includes its smallest term, low * low.
enum class LowByLow { kNowhere, kOnDiagonal, kEverywhere };

#if REAL_BITS == 64

// A block, and a row of one, as operands of products. FP64 tensor cores take them as they are.
using Packed = Block;
using PackedRow = Row;

inline PackedRow pack(const Row& row) { return row; }

// By columns, with rows i and i + 8 side by side, as the left operand wants them in its registers.
using Columns = Vector<2>[kBlock][kBlock / 2];

inline void store_packed(Slot& slot, const PackedRow& row) {
  UNROLLED for (int k = 0; k < kBlock; ++k) slot.as<Columns>()[k][lane() % 8 ^ k % 4 * 2].at[own_row() / 8] = row.at[k];
}

inline Packed load_left(const Slot& slot) {
  Packed packed;
  UNROLLED for (int c = 0; c < 4; ++c) {
    const Vector<2> rows = slot.as<Columns>()[4 * c + lane() % 4][lane() / 4 ^ lane() % 4 * 2];
    packed.at[0][c] = rows.at[0], packed.at[1][c] = rows.at[1];
  }
  return packed;
}

inline Packed load_right(const Slot& slot) { return load_left(slot); }

// sum += a * b^T
inline void add_product(Block& sum, const Packed& a, const Packed& b) { multiply_add(sum, a.at, b.at); }

inline Block product(const Packed& a, const Packed& b, LowByLow) {
  Block sum = {};
  add_product(sum, a, b);
  return sum;
}

inline Block unbiased(const Block& sum) { return sum; }

#else

// A block, and a row of one, as operands of products: the sum of two FP16 planes. Entries must be below 2^16.
constexpr int kHigh = 0, kLow = 1;

struct Plane {
  unsigned pairs[2][2];
};

struct Packed {
  Plane high, low;
};

struct alignas(16) PackedRow {
  unsigned pairs[2][kBlock / 2];
};

inline PackedRow pack(const Row& row) {
  PackedRow planes;
  UNROLLED for (int i = 0; i < kBlock / 2; ++i)
    split_pair(row.at[2 * i], row.at[2 * i + 1], planes.pairs[kHigh][i], planes.pairs[kLow][i]);
  return planes;
}

// Planes in memory. The tensor core reads each 8x8 quarter of one as a word for each lane.
template <int kPlanes> struct alignas(16) Planes {
  unsigned words[2][kPlanes][2][kWarp];  // by top or bottom, plane, and left or right

  void store(const PackedRow& row) {
    UNROLLED for (int plane = 0; plane < kPlanes; ++plane)
      UNROLLED for (int half = 0; half < 2; ++half) {
        auto* quarter = reinterpret_cast<uint4*>(words[own_row() / 8][plane][half]);
        quarter[lane() % 8] = reinterpret_cast<const uint4*>(row.pairs[plane])[half];
      }
  }

  // The two loads give the same values, from shared memory. Each fills the registers in the order
  // that its side of a product takes them; in the other order every product would first copy them.
  Plane load_left(int plane) const {
    Plane to;
    auto& pairs = to.pairs;
    load_four_quarters(pairs[0][0], pairs[1][0], pairs[0][1], pairs[1][1], words[lane() / 8 % 2][plane][lane() / 16]);
    return to;
  }

  Plane load_right(int plane) const {
    Plane to;
    auto& pairs = to.pairs;
    load_four_quarters(pairs[0][0], pairs[0][1], pairs[1][0], pairs[1][1], words[lane() / 16][plane][lane() / 8 % 2]);
    return to;
  }
};

inline const Planes<2>& planes_in(const Slot& slot) { return slot.as<Planes<2>>(); }
inline void store_packed(Slot& slot, const PackedRow& row) { slot.as<Planes<2>>().store(row); }

inline Packed load_left(const Slot& slot) {
  return {planes_in(slot).load_left(kHigh), planes_in(slot).load_left(kLow)};
}

inline Packed load_right(const Slot& slot) {
  return {planes_in(slot).load_right(kHigh), planes_in(slot).load_right(kLow)};
}

// Where 11 bits will do, only the high plane is kept.
using HalfSlot = Planes<1>;

inline void store_packed(HalfSlot& slot, const PackedRow& row) { slot.store(row); }
inline Plane load_left(const HalfSlot& slot) { return slot.load_left(kHigh); }
inline Plane load_right(const HalfSlot& slot) { return slot.load_right(kHigh); }

inline void add_product(Block& sum, const Plane& a, const Plane& b) { multiply_add(sum, a.pairs, b.pairs); }

// a * b^T. The tensor core truncates each time it adds, so the large terms go last, and longer sums are made
// outside it.
inline Block product(const Packed& a, const Packed& b, LowByLow low_by_low) {
  Block sum = {};
  if (low_by_low != LowByLow::kNowhere) add_product(sum, a.low, b.low);
  if (low_by_low == LowByLow::kOnDiagonal) sum = diagonal_of(sum);
  add_product(sum, a.high, b.low);
  add_product(sum, a.low, b.high);
  add_product(sum, a.high, b.high);
  return sum;
}

// sum += a * b^T
inline void add_product(Block& sum, const Packed& a, const Packed& b) { sum += product(a, b, LowByLow::kNowhere); }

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
