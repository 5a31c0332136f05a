// The caller's matrices as kernels see them: with strides of either sign, and a band of entries that count.
#include "_kernels/real.cuh"

// For the parts of shared memory whose size only the launch knows.
template <class T, class Storage> T* at_offset(Storage& shared, int offset) {
  return reinterpret_cast<T*>(reinterpret_cast<char*>(&shared) + offset);
}

struct Range {
  int first, end;

  bool has(int index) const { return first <= index && index < end; }
};

// A matrix from some corner on.
struct View {
  Real* data;
  Index row_stride, column_stride;
  int rows, columns;
  int lowest, highest;   // of column - row, among the entries that count
  bool may_be_reversed;  // known when compiling, so that kernels whose strides are never negative do not pay for it

  Real* address(int row, int column) const { return data + row * row_stride + column * column_stride; }
  View transposed() const {
    return {data, column_stride, row_stride, columns, rows, -highest, -lowest, may_be_reversed};
  }

  bool is_row_major() const {
    if (!may_be_reversed) return column_stride < row_stride;
    return max(column_stride, -column_stride) <= max(row_stride, -row_stride);
  }

  View from(int top, int left) const {
    const int shift = top - left;
    return {address(top, left), row_stride, column_stride, rows - top, columns - left,
            lowest + shift, highest + shift, may_be_reversed};
  }

  Range columns_in(int row) const { return {max(row + lowest, 0), row < rows ? min(row + highest + 1, columns) : 0}; }
  Real diagonal_or_one(int row) const { return columns_in(row).has(row) ? *address(row, row) : 1; }

  // kSide neighbouring lanes go over the square at the corner, at neighbouring addresses.
  // They call `visit(row, column, address, whether it counts)`.
  template <int kSide, class Visit> void for_each(Visit visit) const {
    if (is_row_major()) along_rows<kSide>(visit);
    else transposed().along_rows<kSide>([&](int column, int row, auto... rest) { visit(row, column, rest...); });
  }

  // A warp goes over the matrix's share of 16 rows by `width` columns, 32 columns at a time. It calls
  // `visit(row, first of the 32, column among them, address)`, counting from (top, left). Neighbouring lanes get
  // neighbouring addresses: of as many entries at a time as rows are made of. That is quicker, but ignores the band.
  template <class Visit> void for_each_in_strip(int top, int left, int width, Visit visit) const {
    if (has_rows_of<Word>()) for_each_unit<Word, kWarp / kWordEntries, true>(top, left, width, visit);
    else if (kWordEntries > 2 && has_rows_of<Vector<2>>())
      for_each_unit<Vector<2>, kWarp / 2, true>(top, left, width, visit);
    else if (is_row_major()) for_each_unit<Real, kWarp, true>(top, left, width, visit);
    else for_each_unit<Real, kBlock, false>(top, left, width, visit);
  }

  // A warp zeroes the same.
  void clear(int top, int left, int width) const {
    for_each_in_strip(top, left, width, [](int, int, int, auto* unit) { store_streamed(unit, {}); });
  }

 private:
  template <class Unit> bool has_rows_of() const {
    return column_stride == 1 && (Index(data) | (row_stride | columns) * sizeof(Real)) % sizeof(Unit) == 0;
  }

  template <int kSide, class Visit> void along_rows(Visit visit) const {
    const int column = lane() % kSide;
    const Range counted = transposed().columns_in(column);
    Real* entry = address(0, column);
    UNROLLED for (int row = 0; row < kSide; ++row, entry += row_stride) visit(row, column, entry, counted.has(row));
  }

  // kLanes neighbours go along a row, or else down a column.
  template <class Unit, int kLanes, bool kAlongRows, class Visit>
  void for_each_unit(int top, int left, int width, Visit visit) const {
    constexpr int kEntries = sizeof(Unit) / sizeof(Real), kLines = kWarp / kLanes;
    const int along = lane() % kLanes * kEntries, line = lane() / kLanes;
    const int row = kAlongRows ? line : along, column = kAlongRows ? along : line;
    const int rows_left = rows - top - row, columns_left = min(width, columns - left) - column;
#pragma unroll 1
    for (int first = 0; first < width; first += kWarp) {
      Real* unit = address(top + row, left + first + column);
      UNROLLED for (int step = 0; step < (kAlongRows ? kBlock : kWarp); step += kLines) {
        const int down = kAlongRows ? step : 0, across = kAlongRows ? 0 : step;
        if (down < rows_left && first + across < columns_left)
          visit(row + down, first, column + across, reinterpret_cast<Unit*>(unit));
        unit += kLines * (kAlongRows ? row_stride : column_stride);
      }
    }
  }
};

// Kernel arguments: matrices at equal distances in memory. _kernels/views.py has their fields.
struct Views {
  FIELDS_OF(Views, data, batch_stride, row_stride, column_stride, rows, columns, lowest, highest);

  bool is_empty() const { return lowest > highest; }

  // There may be more rows than 32 bits can count, but no kernel looks that far past its `top`.
  View view(Index matrix, Index top = 0) const {
    const auto near = [](Index far) { return int(min(max(far, Index(-1) << 29), Index(1) << 29)); };
    Real* corner = data + matrix * batch_stride + top * row_stride;
    return {corner, row_stride, column_stride, near(rows - top), int(columns),
            near(lowest + top), near(highest + top), true};
  }
};

struct Squares {
  FIELDS_OF(Squares, data, batch_stride, row_stride, column_stride);

  View view(Index index, int n) const { return {data + index * batch_stride, row_stride, column_stride, n, n, -n, n}; }
};
