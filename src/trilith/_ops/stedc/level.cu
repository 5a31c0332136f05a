// One of the three phases of all merges of one size. The last writes each merge's matrix, for a product to apply.
#include "_ops/stedc/tree.cuh"

struct Level {
  // `columns` is by side, matrix, merge, row and column. The last merge has n rows, and sorts its values.
  FIELDS_OF(Level, tree, size, phase, columns, pitch, values, info, notes);
};

enum Phase { kSolve, kWeigh, kColumns };

inline int rank_of(const Node* nodes, int count, int own) {
  const Real value = nodes[own].value;
  int rank = 0;
#pragma unroll 8
  for (int place = 0; place < count; ++place) {
    const Real other = nodes[place].value;
    rank += other == value ? place < own : kSingular == (other > value);
  }
  return rank;
}

extern "C" __global__ void stedc_level(const __grid_constant__ Level level) {
  const Tree& tree = level.tree;
  const Index task = Index(blockIdx.x) * blockDim.x + threadIdx.x, matrix = task / tree.places;
  const int place = task - matrix * tree.places, size = level.size;
  const bool is_last = size == tree.places, exists = place < tree.n;
  pdl_launch_dependents();
  pdl_wait();
  if (matrix >= tree.batch || (!exists && (is_last || level.phase != kColumns))) return;

  const int shift = tree.shifts[matrix], rows = is_last ? tree.n : size;
  const Merge merge = tree.merge(matrix, shift, place, size);
  Node node = exists ? tree.nodes[task] : Node{};
  if (level.phase != kColumns) {
    level.phase == kSolve ? merge.solve(node) : merge.weigh(node);
    tree.nodes[task] = node;
    return;
  }

  const Index side_stride = tree.batch * (is_last ? tree.n : tree.places) * level.pitch;
  Real* entry = level.columns + (is_last ? matrix * tree.n : task - merge.own) * level.pitch;
  const Scale scale = Scale::noted(level.notes, matrix);
  if (is_last) {
    const int rank = rank_of(tree.nodes + matrix * tree.places, tree.n, place);
    const Real value = scaled_by(scaled_by(node.value, -shift), scale.shift());
    level.values[matrix * tree.n + rank] = scale.is_finite() ? value : not_a_number();
    if (place == 0) level.info[matrix] = scale.is_finite() ? kFine : kNotFinite;
    if (kSides == 0) return;
    entry += rank;
  } else {
    entry += merge.own;
  }

  int row = 0;
  if (exists) {
    const Column column(merge, node);
    if (!is_last) tree.hand_on(matrix, shift, place, size, node);
    const bool is_spoilt = is_last && !scale.is_finite();
#pragma unroll 4
    for (; kSides && row < merge.count; ++row, entry += level.pitch)
      UNROLLED for (int side = 0; side < kSides; ++side)
        entry[side * side_stride] = is_spoilt ? not_a_number() : column.at(side, row);
  }
  for (; kSides && row < rows; ++row, entry += level.pitch)
    UNROLLED for (int side = 0; side < kSides; ++side) entry[side * side_stride] = 0;
}
