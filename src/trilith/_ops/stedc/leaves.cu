// A warp solves a leaf of up to 32 places, by merges that start from single values.
#include "_ops/stedc/tree.cuh"

struct Leaves {
  FIELDS_OF(Leaves, tree, size, vectors);  // `vectors` is by side, matrix, leaf, row and column
};

using Line = Vector<kWarp>;

struct SharedStorage {
  Pole poles[kWarp];
  Root roots[kWarp];
  Term terms[kWarp];
  struct {
    Line line;
    Word padding;
  } columns[kSides ? kSides : 1][kWarp];
};

// Each leaf works it out for itself.
inline int shift_of(const Diagonals& matrix) {
  Real largest = 0;
#pragma unroll 4
  for (int row = lane(); row < matrix.n; row += kWarp)
    largest = fmax(largest, fmax(fabs(matrix.diagonal(row)), fabs(matrix.beside(row))));
  return kLargestExponent - largest_in_warp(scaling_exponent(largest));
}

extern "C" __global__ void __launch_bounds__(kWarp) stedc_leaves(const __grid_constant__ Leaves leaves) {
  SharedStorage& shared = shared_memory<SharedStorage>();
  const Tree& tree = leaves.tree;
  const unsigned size = leaves.size, each = unsigned(tree.places) / size, matrix = blockIdx.x / each;
  const int top = blockIdx.x % each * size, count = min(int(size), int(tree.n) - top), own = lane();
  const bool exists = own < count;
  pdl_launch_dependents();
  pdl_wait();

  const Diagonals diagonals = tree.diagonals(matrix, shift_of(tree.diagonals(matrix, 0)));
  if (top + own == 0) tree.shifts[matrix] = diagonals.shift;
  Node node = exists ? Node::alone(diagonals, top + own) : Node{};
  UNROLLED for (int side = 0; side < kSides; ++side) {
    const bool is_negated = side == 1 && exists && top + own == tree.n - 1 && diagonals.diagonal(top + own) < 0;
    shared.columns[side][own].line = {};
    if (exists) shared.columns[side][own].line.at[own] = is_negated ? -1 : 1;
  }

#pragma unroll 1
  for (int half = 1; half < count; half *= 2) {
    const int start = own & -2 * half;
    const Merge merge{diagonals, top + start, half, min(2 * half, count - start), own - start,
                      shared.poles + start, shared.roots + start, shared.terms + start};
    if (exists) merge.pose(node);
    __syncwarp();
    if (exists) merge.solve(node);
    __syncwarp();
    if (exists) merge.weigh(node);
    __syncwarp();
    Line merged[kSides ? kSides : 1] = {};
    if (exists) {
      const Column column(merge, node);
#pragma unroll 1
      for (int place = 0; place < merge.count; ++place)
        UNROLLED for (int side = 0; side < kSides; ++side) {
          const Real factor = column.at(side, place, merge.terms[place]);
          const Line line = shared.columns[side][start + place].line;
          UNROLLED for (int row = 0; row < kWarp; ++row) merged[side].at[row] += factor * line.at[row];
        }
    }
    __syncwarp();
    UNROLLED for (int side = 0; side < kSides; ++side) shared.columns[side][own].line = merged[side];
  }

  if (exists) tree.hand_on(matrix, diagonals.shift, top + own, size, node);
  UNROLLED for (int side = 0; side < kSides; ++side) {
    const Line line = shared.columns[side][own].line;
    Real* column = leaves.vectors + (Index(side) * gridDim.x + blockIdx.x) * size * size + own;
    UNROLLED for (int row = 0; row < kWarp; ++row)
      if (own < size && row < size) column[row * size] = line.at[row];
  }
}
