// Part of a caller's matrix in shared memory, by columns. A whole thread block copies it, along the smaller stride.
#include "_kernels/view.cuh"

struct Tile {
  Real* entries;
  int pitch;  // odd, so that neither a row nor a column has bank conflicts

  Tile(void* room, int rows) : entries(static_cast<Real*>(room)), pitch(rows | 1) {}

  Real& at(int row, int column) const { return entries[column * pitch + row]; }

  // By cp.async, which the caller awaits.
  void start_load(const View& from) const {
    const auto place_of = [&](int row, int column) { return &at(row, column); };
    for_each_entry(from, place_of, [](Real* place, Real* entry) { cp_async(place, entry); });
  }

  // Each entry of a matrix gets `value_of(row, column)`.
  template <class ValueOf> static void store(const View& to, ValueOf value_of) {
    for_each_entry(to, value_of, [](Real value, Real* entry) { *entry = value; });
  }

 private:
  static constexpr int kAtOnce = 8;

  // `finish(start(row, column), address)`. Neighbouring threads get neighbouring addresses.
  template <class Start, class Finish> static void for_each_entry(const View& view, Start start, Finish finish) {
    if (view.is_row_major())
      down_columns(view.transposed(), [&](int column, int row) { return start(row, column); }, finish);
    else down_columns(view, start, finish);
  }

  template <class Start, class Finish> static void down_columns(const View& view, Start start, Finish finish) {
    const int down = min(view.rows, int(blockDim.x)), across = blockDim.x / down, first = threadIdx.x / down;
    if (first >= across) return;
#pragma unroll 1
    for (int row = threadIdx.x % down; row < view.rows; row += down) {
      Real* entry = view.address(row, first);
      int column = first;
#pragma unroll 1
      while (column + (kAtOnce - 1) * across < view.columns) {
        decltype(start(row, column)) started[kAtOnce];
        UNROLLED for (auto& each : started) each = start(row, column), column += across;
        UNROLLED for (auto& each : started) finish(each, entry), entry += across * view.column_stride;
      }
#pragma unroll 1
      for (; column < view.columns; column += across, entry += across * view.column_stride)
        finish(start(row, column), entry);
    }
  }
};
