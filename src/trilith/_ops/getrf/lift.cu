// The powers of two by which lift.py scales rows. So many neighbouring lanes take a row, and then a matrix.
#include "_kernels/lanes.cuh"
#include "_kernels/view.cuh"

struct RowScales {
  FIELDS_OF(RowScales, a, scales, batch, lanes);

  Index own_task() const { return (Index(blockIdx.x) * blockDim.x + threadIdx.x) >> __ffs(lanes) - 1; }

  // Of `magnitude(i)` below `count`. NaN does not count.
  template <class Magnitude> Real largest_of(int count, Magnitude magnitude) const {
    Real largest = 0;
#pragma unroll 8
    for (int i = lane() & lanes - 1; i < count; i += lanes) largest = fmax(largest, magnitude(i));
    return largest_over_lanes(lanes, largest);
  }
};

// Each row's largest magnitude waits in its scale's place.
extern "C" __global__ void row_sizes(const __grid_constant__ RowScales problem) {
  const Index n = problem.a.rows, task = problem.own_task(), matrix = task / n;
  const Real* row = problem.a.data + matrix * problem.a.batch_stride + (task - matrix * n) * problem.a.row_stride;
  pdl_launch_dependents();
  pdl_wait();
  const bool exists = matrix < problem.batch;
  const Real size = problem.largest_of(exists ? n : 0, [&](int i) { return fabs(row[i * problem.a.column_stride]); });
  if (exists && (lane() & problem.lanes - 1) == 0) problem.scales[task] = size;
}

extern "C" __global__ void row_scales(const __grid_constant__ RowScales problem) {
  constexpr Real kTiny = kIs<float> ? 0x1p-126 : 0x1p-1022;
  const int n = problem.own_task() < problem.batch ? problem.a.rows : 0;
  Real* scales = problem.scales + problem.own_task() * n;
  pdl_launch_dependents();
  pdl_wait();
  const Real largest = problem.largest_of(n, [&](int row) { return scales[row]; });
  const Real least = is_finite(largest) ? largest * (MARGIN * kTiny) : 0;
  for (int row = lane() & problem.lanes - 1; row < n; row += problem.lanes)
    scales[row] = scales[row] < least ? power_of_two(exponent_of(fmin(least / scales[row], 1 / kTiny))) : 1;
}
