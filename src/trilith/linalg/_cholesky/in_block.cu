// Matrices up to 256 wide. One thread block factors each, reading and writing it once, with no workspace.
#include "linalg/_cholesky/arguments.cuh"
#include "linalg/_cholesky/relay.cuh"

constexpr int kMaxWarps = 16;

struct Shared {
  Triangle triangles[2];
  Real scales[kMaxWarps * kBlock];
  int failure;
  // Slots follow: a square whose side is half the number of warps.
  Slot* slots() { return reinterpret_cast<Slot*>(this + 1); }
};

struct MatrixRow {
  static constexpr int first_column = 0;
  Shared& shared;
  BlockRow a, l;
  RowScales scales;
  int half;

  Fetched fetch(int column) const { return a.fetch(column); }
  Block prepare(const Fetched& fetched, int column) const { return scaled(a.sorted(fetched, column), column); }
  Block scaled(const Block& block, int column) const { return scales.scale(block, shared.scales + column * kBlock); }
  Triangle& triangle(int column) const { return shared.triangles[column % 2]; }
  void keep(int column, const Block& block, const Packed&) const { l.store(column, scales.unscale(block)); }

  // A block is needed from its column's turn to its row's, so the bottom left quarter has room for all.
  // The top triangle borrows, transposed, its columns not yet written, and the right one its rows now spent.
  Slot& slot(int row, int column) const {
    if (row < half) return shared.slots()[column * half + row];
    if (column >= half) return shared.slots()[(column - half) * half + row - half];
    return shared.slots()[(row - half) * half + column];
  }
};

extern "C" __global__ void __launch_bounds__(kMaxWarps * kWarp, WARPS_PER_SM / kMaxWarps)
cholesky_in_block(const Problem problem) {
  Shared& shared = shared_memory<Shared>();
  const int warp = warp_in_block(), warps = blockDim.x / kWarp;
  const BlockRow a(problem.a.matrix(blockIdx.x, problem.n), warp), l(problem.l.matrix(blockIdx.x, problem.n), warp);

  Block diagonal = a.sorted(a.fetch(warp), warp);
  Real* own_scales = shared.scales + warp * kBlock;
  for_each_entry([&](int r, int c) {
    if (on_diagonal(r, c)) own_scales[patch_row() + r] = scale_for(diagonal.at[r][c]);
  });
  if (threadIdx.x == 0) shared.failure = kNoFailure;
  __syncthreads();

  MatrixRow row{shared, a, l, RowScales(own_scales), divide_up(warps, 2)};
  diagonal = run_relay(row, row.scaled(diagonal, warp), warp, warps);
  note_failures(shared.failure, diagonal, warp);
  store_from_diagonal(l, warp, row.scales.unscale(diagonal), warps);

  __syncthreads();
  if (threadIdx.x == 0) problem.info[blockIdx.x] = shared.failure == kNoFailure ? 0 : shared.failure;
}
