// Row interchanges, in place. A thread takes a pivot, and works out where the two rows that it names end up from.
#include "_kernels/view.cuh"

constexpr int kThreads = THREADS, kAtOnce = AT_ONCE;

struct RowSwaps {
  FIELDS_OF(RowSwaps, x, pivots, pivots_batch_stride, pivots_row_stride, first, end, is_reversed, parts, part_columns);
};

struct SharedStorage {
  int others[kThreads];
};

extern "C" __global__ void __launch_bounds__(kThreads) laswp(const __grid_constant__ RowSwaps swaps) {
  int* others = shared_memory<SharedStorage>().others;
  const Index matrix = blockIdx.x / unsigned(swaps.parts);
  const Index first_column = blockIdx.x % unsigned(swaps.parts) * swaps.part_columns;
  const int columns = min(swaps.part_columns, swaps.x.columns - first_column);
  const View x = swaps.x.view(matrix);
  const int* pivots = swaps.pivots + matrix * swaps.pivots_batch_stride;
  const int direction = swaps.is_reversed ? -1 : 1, count = swaps.end - swaps.first;
  pdl_wait();
  pdl_launch_dependents();

  for (int done = 0; done < count; done += blockDim.x) {
    const int start = (swaps.is_reversed ? swaps.end - 1 : swaps.first) + direction * done;
    const int chunk = min(int(blockDim.x), count - done), row = start + direction * int(threadIdx.x);
    const bool is_used = int(threadIdx.x) < chunk;
    const int named = is_used ? pivots[row * swaps.pivots_row_stride] : 1;
    const bool is_valid = 0 < named && named <= swaps.x.rows;  // a caller's may not be, and then gives NaN
    const int to[2] = {row, is_valid ? named - 1 : row};
    others[threadIdx.x] = is_valid ? to[1] : -1;
    __syncthreads();

    int from[2] = {to[0], to[1]};
    for (int i = chunk - 1; i >= 0; --i) {
      const int one = start + direction * i, other = others[i];
      UNROLLED for (int& source : from) source = source == one ? other : source == other && other >= 0 ? one : source;
    }

    for (int column = 0; column < columns; column += kAtOnce) {
      Real* corner = x.data + (first_column + column) * x.column_stride;
      Real moved[2][kAtOnce];
      const auto for_each_move = [&](auto visit) {
        UNROLLED for (int i = 0; i < 2; ++i)
          UNROLLED for (int c = 0; c < kAtOnce; ++c)
            if (is_used && from[i] != to[i] && column + c < columns)
              visit(i, moved[i][c], corner + c * x.column_stride);
      };
      for_each_move([&](int i, Real& own, Real* top) {
        own = from[i] < 0 ? not_a_number() : top[from[i] * x.row_stride];
      });
      __syncthreads();
      for_each_move([&](int i, Real& own, Real* top) { top[to[i] * x.row_stride] = own; });
    }
    __syncthreads();
  }
}
