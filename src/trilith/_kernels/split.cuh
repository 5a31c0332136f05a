// Products of packed blocks on tensor cores, as accurate as the element type. In FP32 that takes the hi/lo split.
//
// If that loses no digit of it, an FP32 block becomes two FP16 planes, high + low / 2^11, whose products take half the
// time of TF32's. They hold 22 bits of every entry from 2^-14 to 2^15, but fewer below. Otherwise its floats stay as
// they are, in the planes' place. So no result depends on the planes' floor.
#include "_kernels/fragment.cuh"

// Powers of two that bring the rows of a positive definite matrix's factor to one size without rounding.
//
// With S = diag(scales), the kernels factor S A S, whose factor is S L. Since |L[i, j]| <= sqrt(A[i, i]),
// the diagonal alone says how far each row may be scaled up. That also keeps pivots normal.

// Scaled rows have norms from 2^44 to 2^45: as large as TF32's products allow, so that few rows would have to shrink.
constexpr int kScaledTop = 44;
constexpr Real kScaledUnit = IS_SPLIT ? 0x1p30 : 1;  // what a 1 stands for once they are packed

// A row that is larger is left so, since its small entries would underflow. Fast precision does not care for those.
inline Real scale_for(Real diagonal) {
  const int exponent = kScaledTop - (exponent_of(diagonal) >> 1);
  return power_of_two(FAST ? exponent : max(exponent, 0));
}

inline bool may_be_large(Real scale) { return scale == 1; }

inline Real inverse_of(Real scale) { return power_of_two(-exponent_of(scale)); }

enum Side { kLeft, kRight };  // of a product

#if !IS_SPLIT

// A block, and a row of one, as operands of products. FP64 tensor cores take them as they are.
using PackedFragment = Fragment;

struct PackedRow {
  Row row;
  static constexpr unsigned form = 0;
};

inline PackedRow pack(const Row& row, Real, bool, bool = true) { return {row}; }

// By columns, with rows i and i + 8 side by side, as the left operand wants them in its registers.
using Columns = Vector<2>[kBlock][kBlock / 2];

inline void store_packed(Slot& slot, const PackedRow& packed) {
  UNROLLED for (int k = 0; k < kBlock; ++k)
    slot.as<Columns>()[k][lane() % 8 ^ k % 4 * 2].at[own_row() / 8] = packed.row.at[k];
}

template <Side> PackedFragment load_packed(const Slot& slot) {
  PackedFragment packed;
  UNROLLED for (int c = 0; c < 4; ++c) {
    const Vector<2> rows = slot.as<Columns>()[4 * c + lane() % 4][lane() / 4 ^ lane() % 4 * 2];
    packed.at[0][c] = rows.at[0], packed.at[1][c] = rows.at[1];
  }
  return packed;
}

// a * b^T has no small terms.
constexpr Real kLowUnit = 0;

inline Fragment large_terms(const PackedFragment& a, const PackedFragment& b) {
  Fragment sum = {};
  multiply_add(sum, a.at, b.at);
  return sum;
}

inline void add_small_terms(Fragment&, const PackedFragment&, const PackedFragment&, bool) {}

inline Fragment unbiased(const Fragment& sum) { return sum; }

#else

constexpr int kHigh = 0, kLow = 1;
constexpr float kLowUnit = 0x1p-11f;
constexpr int kPlaneTop = 14;  // the exponent of the largest entries

// TF32's subnormals end 2^13 before FP32's, so operands are raised by that much. A caller's factor must have none left,
// since the tensor core aligns a sum as if they were normal. From kHuge on, the raised products could overflow.
#if ROW_UNITS
constexpr float kLeftRaise = 0x1p13f, kRightRaise = 0x1p23f, kHuge = 0x1p40f;
#else
constexpr float kLeftRaise = 0x1p13f, kRightRaise = 0x1p13f, kHuge = 0x1p45f;
#endif

struct Plane {
  unsigned pairs[2][2];
};

struct PackedFragment {
  Plane high, low;
};

struct alignas(16) PackedRow {
  unsigned pairs[2][kBlock / 2];
  unsigned form;  // the same in all lanes
};

// NaN does not count.
inline float largest_of(const Row& row) {
  float largest = 0;
  UNROLLED for (int k = 0; k < kBlock; ++k) largest = fmaxf(largest, fabsf(row.at[k]));
  return largest;
}

// Whether planes lose no digit of a row, when a 1 in them stands for `unit`. With Inf it has none to lose.
inline bool fits_planes(const Row& row, float largest, float unit) {
  // In the order of magnitudes, but zero wraps around to the end.
  const auto key_of = [](float entry) { return 2 * unsigned(__float_as_int(entry)) - 1; };
  unsigned least = ~0u;
  UNROLLED for (int k = 0; k < kBlock; ++k) least = min(least, key_of(row.at[k]));
  return (least >= key_of(0x1p-14f * unit) && largest < 0x1.8p15f * unit) || !is_finite(largest);
}

// By a whole warp, for those of its lanes' rows that count. `unit` is what a 1 in the planes stands for. Unless
// `may_be_large`, a row is below kHuge and below 2^15 units.
inline PackedRow pack(const Row& row, float unit, bool may_be_large, bool counts = true) {
  PackedRow packed;
  const float scale = inverse_of(unit);
  float least = unit;
  UNROLLED for (int i = 0; i < kBlock / 2; ++i) {
    const float x = row.at[2 * i], y = row.at[2 * i + 1];
    split_pair(x * scale, y * scale, packed.pairs[kHigh][i], packed.pairs[kLow][i]);
    least = fminf(least, fminf(fabsf(x), fabsf(y)));
  }
  packed.form = 0;
  if (!FAST && any_lane(counts && (may_be_large || least < 0x1p-14f * unit))) {
    const float largest = largest_of(row);
    packed.form = any_lane(counts && !fits_planes(row, largest, unit)) * kIsFloats;
    packed.form |= any_lane(counts && largest >= kHuge) * kIsHuge;
    if (packed.form & kIsFloats)
      UNROLLED for (int k = 0; k < kBlock; ++k) packed.pairs[k % 2][k / 2] = __float_as_int(row.at[k]);
  }
  return packed;
}

// In memory. The tensor core reads each 8x8 quarter of a plane as a word for each lane.
template <int kPlanes> struct alignas(16) Planes {
  unsigned words[2][kPlanes][2][kWarp];  // by top or bottom, plane, and left or right

  // Both sides get the same values, from shared memory. Each has the registers filled in the order that its side of a
  // product takes them; in the other order every product would first copy them.
  template <Side kSide> Plane load(int plane) const {
    Plane to;
    auto& p = to.pairs;
    if (kSide == kLeft) ldmatrix_x4(p[0][0], p[1][0], p[0][1], p[1][1], row_in(plane, lane() & 8, lane() & 16));
    else ldmatrix_x4(p[0][0], p[0][1], p[1][0], p[1][1], row_in(plane, lane() & 16, lane() & 8));
    return to;
  }

  // The lane's row of a quarter. As one offset it is worked out once, and not for every block.
  const unsigned* row_in(int plane, bool is_bottom, bool is_right) const {
    return &words[0][plane][0][0] + ((is_bottom ? 2 * kPlanes * kWarp : 0) | (is_right ? kWarp : 0) | lane() % 8 * 4);
  }
};

template <int kPlanes> void store_packed(Planes<kPlanes>& to, const PackedRow& row) {
  UNROLLED for (int plane = 0; plane < kPlanes; ++plane)
    UNROLLED for (int half = 0; half < 2; ++half) {
      auto* quarter = reinterpret_cast<uint4*>(to.words[own_row() / 8][plane][half]);
      quarter[lane() % 8] = reinterpret_cast<const uint4*>(row.pairs[plane])[half];
    }
}

inline const Planes<2>& planes_in(const Slot& slot) { return slot.as<Planes<2>>(); }
inline void store_packed(Slot& slot, const PackedRow& row) { store_packed(slot.as<Planes<2>>(), row); }

template <Side kSide> PackedFragment load_packed(const Slot& slot) {
  return {planes_in(slot).load<kSide>(kHigh), planes_in(slot).load<kSide>(kLow)};
}

// The low plane at its true size, for a product with another low one.
inline Plane shrunk(Plane low) {
  UNROLLED for (auto& row : low.pairs)
    UNROLLED for (unsigned& pair : row) pair = shrink_pair(pair);
  return low;
}

// Products of FP32 blocks that have no floor, for where FP16 planes could not hold one of them.

// A packed block of either form, read as floats. `unit_of` takes a row.
template <class UnitOf> struct Floats {
  const Slot& slot;
  unsigned form;
  UnitOf unit_of;

  // One of a row's eight pairs.
  Vector<2> pair_at(int row, int pair) const {
    const auto& words = planes_in(slot).words[row / 8];
    const unsigned high = words[kHigh][pair / 4][row % 8 * 4 + pair % 4];
    const unsigned low = words[kLow][pair / 4][row % 8 * 4 + pair % 4];
    return form & kIsFloats ? as_floats(high, low) : widened(high, low, unit_of(row));
  }

  PackedFragment words() const { return load_packed<kLeft>(slot); }
  Fragment fragment() const { return fragment(words()); }

  Fragment fragment(const PackedFragment& packed) const {
    Fragment block;
    const auto fill = [&](auto pair_of) {
      for_each_entry([&](int r, int c) {
        block.at[r][c] = pair_of(packed.high.pairs[r][c / 2], packed.low.pairs[r][c / 2], fragment_row(r)).at[c % 2];
      });
    };
    if (form & kIsFloats) fill([](unsigned first, unsigned second, int) { return as_floats(first, second); });
    else fill([&](unsigned high, unsigned low, int row) { return widened(high, low, unit_of(row)); });
    return block;
  }

 private:
  static Vector<2> as_floats(unsigned first, unsigned second) {
    return {__int_as_float(first), __int_as_float(second)};
  }

  static Vector<2> widened(unsigned high, unsigned low, float unit) {
    Vector<2> highs, lows;
    widen_pair(high, highs.at[0], highs.at[1]), widen_pair(low, lows.at[0], lows.at[1]);
    return {fma(lows.at[0], kLowUnit, highs.at[0]) * unit, fma(lows.at[1], kLowUnit, highs.at[1]) * unit};
  }
};

template <class UnitOf> Floats<UnitOf> floats_in(const Slot& slot, unsigned form, UnitOf unit_of) {
  return {slot, form, unit_of};
}

// A raised fragment as two TF32 numbers, high + low, which have FP32's exponents.
struct Tf32 {
  float high[2][2][2], low[2][2][2];  // by half of the depth, row of the fragment, and entry

  static Tf32 left(const Fragment& block) { return {block, kLeftRaise}; }
  static Tf32 right(const Fragment& block) { return {block, kRightRaise}; }

 private:
  // Veltkamp's split: the first product rounds an entry to 11 bits, and both differences are exact.
  Tf32(const Fragment& block, float raise) {
    for_each_entry([&](int r, int c) {
      const float entry = block.at[r][c], rounded = fma(entry, -0x1p13f * raise, entry * ((0x1p13f + 1) * raise));
      high[c / 2][r][c % 2] = rounded, low[c / 2][r][c % 2] = fma(entry, raise, -rounded);
    });
  }
};

constexpr float kTf32Unit = 1 / (kLeftRaise * kRightRaise);  // of a product

// a * b^T. The tensor core truncates each time it adds, so the large terms go last.
inline Fragment product(const Tf32& a, const Tf32& b, bool keeps_low_by_low) {
  Fragment sum = {};
  if (keeps_low_by_low)
    UNROLLED for (int half = 0; half < 2; ++half) multiply_add(sum, a.low[half], b.low[half]);
  UNROLLED for (int half = 0; half < 2; ++half)
    multiply_add(sum, a.high[half], b.low[half]), multiply_add(sum, a.low[half], b.high[half]);
  UNROLLED for (int half = 0; half < 2; ++half) multiply_add(sum, a.high[half], b.high[half]);
  return sum;
}

// left * right^T by plain multiply-adds, in which nothing overflows before its time.
template <class Left, class Right> Fragment plain_product(const Left& left, const Right& right) {
  Fragment sum = {};
#pragma unroll 1
  for (int pair = 0; pair < kBlock / 2; ++pair) {
    const Vector<2> rows[2] = {left.pair_at(fragment_row(0), pair), left.pair_at(fragment_row(1), pair)};
    UNROLLED for (int c = 0; c < 4; ++c) {
      const Vector<2> column = right.pair_at(fragment_column(c), pair);
      UNROLLED for (int r = 0; r < 2; ++r)
        sum.at[r][c] = fma(rows[r].at[1], column.at[1], fma(rows[r].at[0], column.at[0], sum.at[r][c]));
    }
  }
  return sum;
}

// For planes, a * b^T = large terms + small terms * kLowUnit. The tensor core truncates each time it adds, which only
// the small terms can bear. So longer sums of the large ones are made outside it.
inline Fragment large_terms(const PackedFragment& a, const PackedFragment& b) {
  Fragment sum = {};
  multiply_add(sum, a.high.pairs, b.high.pairs);
  return sum;
}

inline void add_small_terms(Fragment& sum, const PackedFragment& a, const PackedFragment& b, bool keeps_low_by_low) {
  multiply_add(sum, a.high.pairs, b.low.pairs), multiply_add(sum, a.low.pairs, b.high.pairs);
  if (keeps_low_by_low) multiply_add(sum, shrunk(a.low).pairs, b.low.pairs);
}

// Truncation leaves products half a last place too small on average, which would act as jitter. Adding the
// last bit once more gives that back, to a product or to a sum of them, and leaves short exact values alone.
inline Fragment unbiased(Fragment sum) {
  for_each_entry([&](int r, int c) {
    const float without_last_bit = __int_as_float(__float_as_int(sum.at[r][c]) & ~1);
    sum.at[r][c] = fma(2.0f, sum.at[r][c], -without_last_bit);
  });
  return sum;
}

#endif
