// Which matrices lift.py transposes, and how it scales their rows. So many neighbouring lanes take a line, and
// then a matrix.
#include "_kernels/exponents.cuh"
#include "_kernels/lanes.cuh"
#include "_kernels/view.cuh"

// All rows, or all columns. A line's size is the exponent of its largest entry. NaN does not count.
// Its zeros are counted up to its first other entry.
struct LineSizes {
  FIELDS_OF(LineSizes, a, sizes, zeros, lanes, blocks);
};

struct RowScales {
  FIELDS_OF(RowScales, rows, columns, scales, is_transposed, of_matrix, of_transpose, batch, lanes);
};

inline Index own_task(Index block, int lanes) { return (block * blockDim.x + threadIdx.x) >> __ffs(lanes) - 1; }

inline void measure(const LineSizes& lines, Index block, Index batch) {
  const Index n = lines.a.rows, task = own_task(block, lines.lanes), matrix = task / n;
  const Real* line = lines.a.data + matrix * lines.a.batch_stride + (task - matrix * n) * lines.a.row_stride;
  const int lanes = lines.lanes, own = lane() & lanes - 1, count = matrix < batch ? n : 0;
  pdl_launch_dependents();
  pdl_wait();
  Real largest = 0;
  int zeros = count;
#pragma unroll 8
  for (int i = own; i < count; i += lanes) {
    const Real entry = line[i * lines.a.column_stride];
    largest = fmax(largest, fabs(entry)), zeros = entry == 0 ? zeros : min(zeros, i);
  }
  largest = largest_over_lanes(lanes, largest), zeros = -largest_over_lanes(lanes, -zeros);
  if (count && own == 0) lines.sizes[task] = scaling_exponent(largest), lines.zeros[task] = zeros;
}

extern "C" __global__ void line_sizes(const __grid_constant__ RowScales problem) {
  const bool has_rows = blockIdx.x < problem.rows.blocks;
  measure(has_rows ? problem.rows : problem.columns, blockIdx.x - (has_rows ? 0 : problem.rows.blocks), problem.batch);
}

// Of a matrix's lines that are not zero.
struct Spread {
  int largest = kLeastExponent, least = kBias;
  Index shortfall = 0;  // the sum of their distances from the largest

  Spread(const int* sizes, int n, int lanes) {
    int count = 0;
#pragma unroll 4
    for (int i = lane() & lanes - 1; i < n; i += lanes)
      if (const int size = sizes[i]; size > kLeastExponent)
        largest = max(largest, size), least = min(least, size), shortfall -= size, ++count;
    largest = largest_over_lanes(lanes, largest), least = -largest_over_lanes(lanes, -least);
    shortfall = sum_over_lanes(lanes, shortfall + Index(count) * largest);
  }
};

// The least exponent, up to zero, that takes none of a row's entries below the normal numbers.
inline int exact_limit(const View& a, int row) {
  int limit = 1 - kBias;
#pragma unroll 1
  for (int column = 0; column < a.columns; ++column)
    if (const Real entry = *a.address(row, column); entry != 0) limit = max(limit, 1 - kBias - exponent_of(entry));
  return min(limit, 0);
}

extern "C" __global__ void row_scales(const __grid_constant__ RowScales problem) {
  constexpr int kMost = kBias - 1;  // of a scale's exponent
  const int lanes = problem.lanes;
  const Index matrix = own_task(blockIdx.x, lanes);
  const int n = matrix < problem.batch ? problem.rows.a.rows : 0;
  const Index first = matrix * n;
  pdl_launch_dependents();
  pdl_wait();
  Index excess = 0;  // of the columns' leading zeros over the rows'
#pragma unroll 4
  for (int i = lane() & lanes - 1; i < n; i += lanes)
    excess += problem.columns.zeros[first + i] - problem.rows.zeros[first + i];
  const bool is_transposed = sum_over_lanes(lanes, excess) > 0;
  const LineSizes& lines = is_transposed ? problem.columns : problem.rows;
  const int *sizes = lines.sizes + first, *others = (is_transposed ? problem.rows : problem.columns).sizes + first;
  const Spread rows(sizes, n, lanes), columns(others, n, lanes);
  const bool are_units = ROW_WEIGHT * rows.shortfall >= COLUMN_WEIGHT * columns.shortfall;
  const int level = rows.largest - (are_units ? MARGIN : kMost - MARGIN);
  const int wanted = max(min(-columns.least, kMost - max(level - rows.least, 0)), 0);
  const int common = min(wanted, kBias - HEADROOM - rows.largest);
  for (int row = lane() & lanes - 1; row < n; row += lanes) {
    const bool is_scaled = sizes[row] > kLeastExponent && rows.largest <= kBias;
    int exponent = is_scaled ? min(max(level - sizes[row], 0) + common, kMost) : 0;
    if (exponent < 0) exponent = max(exponent, exact_limit(lines.a.view(matrix), row));
    const Real scale = problem.scales[first + row] = power_of_two(exponent);
    problem.of_matrix[first + row] = is_transposed ? 0 : scale;
    problem.of_transpose[first + row] = is_transposed ? scale : 0;
    if (row == 0) problem.is_transposed[matrix] = is_transposed;
  }
}
