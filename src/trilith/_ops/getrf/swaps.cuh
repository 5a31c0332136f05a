// What the kernels share that make row interchanges.
#include "_kernels/view.cuh"

struct RowSwaps {
  FIELDS_OF(RowSwaps, x, source, pivots, pivots_batch_stride, pivots_row_stride, count, first, is_reversed, parts,
            part_columns);

  Index matrix() const { return blockIdx.x / unsigned(parts); }

  // The thread block's share of the columns.
  View part_of(const Views& views) const {
    const Index left = blockIdx.x % unsigned(parts) * part_columns;
    View part = views.view(matrix());
    part.data += left * part.column_stride, part.columns = min(part_columns, views.columns - left);
    return part;
  }

  // Swaps are numbered in the order in which they are made.
  int row_of(int swap) const { return is_reversed ? count - 1 - swap : swap; }

  // Negative if a caller's pivot is out of range, which then gives NaN.
  int other_row_of(int swap) const {
    const Index other = pivots[matrix() * pivots_batch_stride + row_of(swap) * pivots_row_stride] - first - 1;
    return 0 <= other && other < x.rows ? other : -1;
  }
};

// The two rows that one swap names, and the rows whose entries a run of swaps brings to them.
struct Moves {
  int to[2], from[2];

  Moves(int row, int other) : to{row, other < 0 ? row : other}, from{to[0], to[1]} {}

  // Called for each swap of the run, from the last to the first.
  void undo(int row, int other) {
    UNROLLED for (int& source : from) source = source == row ? other : source == other && other >= 0 ? row : source;
  }
};
