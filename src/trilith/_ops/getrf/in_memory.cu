// A panel of any height, in place, whose own swaps are still to be made. A thread block owns a column. It applies each
// column to its left as that is published, and then factors and publishes its own.
//
// Nothing marks the rows that have been pivots'. They are updated like the others, and mended at the end.
#include "_ops/getrf/panel.cuh"

struct LuInMemory {
  FIELDS_OF(LuInMemory, panel, counters);
};

struct SharedStorage {
  Real entries[WIDTH];  // of U, by step
  int rows[WIDTH];
  Candidate candidates[kWarp];
  int ticket;
};

extern "C" __global__ void __launch_bounds__(THREADS) lu_in_memory(const __grid_constant__ LuInMemory arguments) {
  const LuPanel& panel = arguments.panel;
  static_assert(WIDTH <= THREADS);
  SharedStorage& shared = shared_memory<SharedStorage>();
  pdl_wait();
  // Columns are taken from a counter, so that a thread block waits only for running ones.
  if (threadIdx.x == 0) shared.ticket = atomicAdd(arguments.counters, 1);
  __syncthreads();
  const Index matrix = shared.ticket % int(panel.batch);
  int* published = arguments.counters + (1 + matrix) * COUNTER_WORDS;
  const View lu = panel.lu.view(matrix);
  const int column = shared.ticket / int(panel.batch), own = threadIdx.x, rows = panel.lu.rows;
  const auto entry = [&](int row) -> Real& { return *lu.address(row, column); };
  const auto for_each_row = [&](auto visit) {
#pragma unroll 4
    for (unsigned row = own; row < unsigned(rows); row += THREADS) visit(int(row));  // it may end past 2^31
    __syncthreads();
  };

  int position = own;  // of this thread's first row. Others are not displaced
  const auto swap = [&](int step, int pivot) {
    if (own == 0) shared.rows[step] = pivot;
    __syncthreads();
    if (position == pivot) shared.rows[step] = own;
    position = position == pivot ? step : position == step ? pivot : position;
    __syncthreads();
    if (own == 0) shared.entries[step] = entry(shared.rows[step]);
    __syncthreads();
    return shared.entries[step];
  };

#pragma unroll 1
  for (int step = 0; step < column; ++step) {
    while (load_acquire(published) <= step) continue;
    const Real above = swap(step, panel.pivot_at(matrix, step) - int(panel.first) - 1);
    for_each_row([&](int row) { entry(row) = fma(-*lu.address(row, step), above, entry(row)); });
  }

  if (own < column) entry(shared.rows[own]) = 0;
  __syncthreads();
  Candidate best;
  for_each_row([&](int row) { best.consider(Candidate::of(entry(row), row == own ? position : row)); });
  best = best.best_in_block(shared.candidates);
  const int pivot = panel.is_pivoted && best.magnitude ? best.position : column;
  const Real divisor = swap(column, pivot);
  if (own == 0) {
    panel.pivot_at(matrix, column) = panel.first + pivot + 1;
    panel.report(matrix, column, divisor == 0 ? column : -1);
  }
  if (divisor != 0) for_each_row([&](int row) { entry(row) /= divisor; });
  if (own <= column) entry(shared.rows[own]) = shared.entries[own];
  __syncthreads();
  if (own == 0) store_release(published, column + 1);
}
