// What the panel kernels of LU and QR share. A matrix's rows are dealt among the threads of a group of thread blocks,
// kDepth to a thread, which holds a slab of each in registers.
//
// A step finishes the slab's first column, and moves the rows one register to the left. So the loop over steps need not
// be unrolled, and fits the instruction cache.
#include "_kernels/block_group.cuh"
#include "_kernels/tile.cuh"

constexpr int kDepth = DEPTH, kWarps = WARPS;  // at most
constexpr int kSlab = SLAB_BYTES / sizeof(Real);
constexpr int kWarpsOnAnSm = kDepth == 1 ? 16 : kDepth * kWarps == 8 ? 12 : 8;  // as many as need not spill

using Line = Vector<kSlab>;

struct Deal {
  const int warp = warp_in_block(), warps = blockDim.x / kWarp;
  const int top, own_top = warp * kDepth * kWarp + lane();  // the thread block's first row, and the thread's within it

  explicit Deal(int rank) : top(rank * block_rows()) {}

  static int block_rows() { return kDepth * blockDim.x; }
  int row_in_block(int r) const { return own_top + r * kWarp; }
  int row_of(int r) const { return top + row_in_block(r); }
};

// Calls `factor(matrix)` for each of a group's.
template <class Group, class Factor> void for_each_matrix(Group& group, Index batch, Factor factor) {
  pdl_wait();
  pdl_launch_dependents();
  if constexpr (kLink != kGrid) return factor(group.number);
#pragma unroll 1
  for (Index matrix = group.number; matrix < batch; matrix += group.count()) factor(matrix), __syncthreads();
}
