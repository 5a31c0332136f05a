// Row interchanges in place, which touch only the rows that move. A thread takes a swap.
#include "_ops/getrf/swaps.cuh"

constexpr int kThreads = THREADS, kAtOnce = 8;

struct SharedStorage {
  int others[kThreads];
};

extern "C" __global__ void __launch_bounds__(kThreads) laswp(const __grid_constant__ RowSwaps swaps) {
  int* others = shared_memory<SharedStorage>().others;
  const View x = swaps.part_of(swaps.x);
  pdl_wait();
  pdl_launch_dependents();

  for (int done = 0; done < swaps.count; done += blockDim.x) {
    const int run = min(int(blockDim.x), int(swaps.count) - done), own = done + threadIdx.x;
    const bool is_used = int(threadIdx.x) < run;
    Moves moves(swaps.row_of(own), others[threadIdx.x] = is_used ? swaps.other_row_of(own) : -1);
    __syncthreads();
#pragma unroll 8
    for (int i = run - 1; i >= 0; --i) moves.undo(swaps.row_of(done + i), others[i]);

    for (int column = 0; column < x.columns; column += kAtOnce) {
      Real moved[2][kAtOnce];
      const auto for_each_move = [&](auto visit) {
        UNROLLED for (int i = 0; i < 2; ++i)
          UNROLLED for (int c = 0; c < kAtOnce; ++c)
            if (is_used && moves.from[i] != moves.to[i] && column + c < x.columns) visit(i, moved[i][c], column + c);
      };
      for_each_move([&](int i, Real& own, int c) {
        own = moves.from[i] < 0 ? not_a_number() : *x.address(moves.from[i], c);
      });
      __syncthreads();
      for_each_move([&](int i, Real& own, int c) { *x.address(moves.to[i], c) = own; });
    }
    __syncthreads();
  }
}
