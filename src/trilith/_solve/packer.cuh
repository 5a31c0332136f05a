// Rows of the factor and of x as operands of products.
//
// In FP32 the factor has one scale, from its survey. Nothing bounds x in advance, so every 16 solved entries of a
// vector get their own. The unit that goes with them takes a product back to its true size.
#include "_tiles/scales.cuh"
#include "_tiles/solve.cuh"

#if ROW_UNITS

struct Packer {
  // Without it a Gaussian process's solution has a third more error.
  static constexpr LowByLow kLowByLow = LowByLow::kEverywhere;

  int factor_exponent;
  RowUnits* tile_units;  // for each of the tile's slabs

  PackedRow pack_factor(const Row& row) const { return pack_scaled(row, factor_exponent); }

  PackedRow pack_solved(const Row& row, int vector, int column) const {
    float largest = 0;
    UNROLLED for (float entry : row.at) largest = fmaxf(largest, fabsf(entry));
    // Both the scale and the unit must be normal numbers.
    const int exponent = max(exponent_of(largest), max(kTop - 127, 2 * kTop - 126 - factor_exponent));
    tile_units[column].rows[vector] = power_of_two(min(exponent + factor_exponent - 2 * kTop, 127));
    return pack_scaled(row, exponent);
  }

  Units units(int block_row, int column) const { return tile_units[column].of_block(block_row); }

  void share_unit(LeftSlabs& slabs, int vector, int column) const {
    slabs.row_units.rows[vector] = tile_units[column].rows[vector];
  }

 private:
  static constexpr int kTop = 14;  // the exponent that the largest entry is taken to

  static PackedRow pack_scaled(Row row, int exponent) {
    UNROLLED for (float& entry : row.at) entry *= power_of_two(kTop - exponent);
    return pack(row);
  }
};

#else

struct Packer : Unscaled {
  Packer(int, RowUnits*) {}

  PackedRow pack_factor(const Row& row) const { return pack(row); }
  void share_unit(LeftSlabs&, int, int) const {}
};

#endif
