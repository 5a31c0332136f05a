// Matrices that fit in shared memory. One thread block factors each, reading and writing it once, with no workspace.
#include "_ops/potrf/square.cuh"

constexpr int kMaxWarps = MAX_WARPS;

struct alignas(128) SharedStorage {
  Real scales[kMaxWarps * kBlock];
  int failure;
  unsigned char forms[kMaxWarps * (kMaxWarps + 1) / 2];
  // A staging buffer for each warp follows, and then the lower triangle.
  Slot* staging() { return reinterpret_cast<Slot*>(this + 1); }
};
static_assert(sizeof(SharedStorage) == STORAGE_BYTES);

// A warp's row of blocks, from the caller's matrix to its scaled form.
inline void load_scaled(Slot* slots, const View& a, int warp, int side, Real* scales) {
  const int top = warp * kBlock, blocks = warp < side ? warp + 1 : 0;
  start_copying_blocks(slots, blocks, a, top, 0);
  cp_async_wait_all(), __syncwarp();
  if (lane() < kBlock) scales[top + lane()] = scale_for(top + lane() < a.rows ? slots[warp].at(lane(), lane()) : 1);
  __syncthreads();
  pad_and_scale(slots, blocks, a.rows - top, true, scales + top, scales);
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(kMaxWarps * kWarp, FEW_REGISTERS ? 2 : 1)
cholesky_in_block(const CholeskyProblem problem) {
  SharedStorage& shared = shared_memory<SharedStorage>();
  const int warps = blockDim.x / kWarp, side = divide_up(problem.n, kBlock);
  const PingPong pingpong = {warp_in_block(), warps};
  const Square<0> square = {shared.staging() + warps, shared.forms, shared.scales, side, shared.failure};
  const View a = problem.a.view(blockIdx.x, problem.n), l = problem.l.view(blockIdx.x, problem.n);
  if (threadIdx.x == 0) shared.failure = kNoFailure;
  pdl_launch_dependents();
  pdl_wait();

  load_scaled(row_of(square.slots, pingpong.warp), a, pingpong.warp, side, shared.scales);
  const Destination destination = {l, 0, 0, shared.staging() + pingpong.warp};
  square.factor_into(destination, pingpong, [](int, int, const PackedRow&) {}, [&](int column) {
    // Zeros that share a sector with the factor are cheaper if both reach memory at once. The last pair has most time.
    if (pingpong.pair() == warps / 2 - 1) clear_above(l, 0, side, column);
  });
  __syncthreads();
  if (threadIdx.x == 0) problem.info[blockIdx.x] = shared.failure == kNoFailure ? 0 : shared.failure;
}
