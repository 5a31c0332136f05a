// Matrices of any size, in one launch: a left-looking graph of tiles, whose tasks each thread block takes one by one.
//
// A task subtracts from its tile the products of the tiles to its left. Then it factors it, or solves it against the
// diagonal tile above. Results are announced a slab at a time, so each task runs just behind those that it needs.
// The workers never wait for another thread block. Two more warps do that for them: a feeder and an announcer.
#include "linalg/_cholesky/announcer.cuh"
#include "linalg/_cholesky/feeder.cuh"
#include "linalg/_cholesky/worker.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
cholesky_tile_graph(const __grid_constant__ Graph graph) {
  Shared& shared = shared_memory<Shared>();
  const int warp = warp_in_block();
  if (threadIdx.x == 0) shared.prepare();
  __syncthreads();
  await_earlier_work();

  if (warp < kTileBlocks) {
    take_helpers_registers();
    work(graph, shared, warp);
  } else {
    give_up_registers();
    if (warp == kFeeder) feed(graph, shared);
    if (warp == kAnnouncer) announce(graph, shared);
  }
}
