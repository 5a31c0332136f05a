// One of the three phases of all merges of one size. The last writes each merge's matrix, for a product to apply.
#include "_ops/stedc/tree.cuh"

struct Level {
  // `columns` is by side, matrix, merge, row and column. The last merge has n rows, and sorts its values.
  FIELDS_OF(Level, tree, size, phase, columns, pitch, order, values, info, notes);
};

enum Phase { kSolve, kWeigh, kColumns };

// Or -1 if any is NaN, since they then have no order.
inline int rank_of(const Node* nodes, int count, int own) {
  const Real value = nodes[own].value;
  int rank = 0;
  bool is_lost = false;
#pragma unroll 8
  for (int place = 0; place < count; ++place) {
    const Real other = nodes[place].value;
    rank += other == value ? place < own : kSingular == (other > value);
    is_lost |= other != other;
  }
  return is_lost ? -1 : rank;
}

// Writes a value where it belongs. `order` says which place each column is for.
inline void sort(const Level& level, Index matrix, int place, const Node& node) {
  const Tree& tree = level.tree;
  const Scale scale = Scale::noted(level.notes, matrix);
  const int rank = rank_of(tree.nodes + matrix * tree.places, tree.n, place);
  const Info info = !scale.is_finite() ? kNotFinite : rank < 0 ? kNotConverged : kFine;
  const Index sorted = matrix * tree.n + (rank < 0 ? place : rank);
  const Real value = scaled_by(scaled_by(node.value, -tree.shifts[matrix]), scale.shift());
  level.values[sorted] = info ? not_a_number() : value, level.order[sorted] = place;
  if (place == 0) level.info[matrix] = info;
}

// Places past the matrix's end get zeros, since the product takes them too.
inline void write_column(const Level& level, Index matrix, int column) {
  const Tree& tree = level.tree;
  const bool is_last = level.size == tree.places, exists = column < tree.n;
  const int place = is_last ? level.order[matrix * tree.n + column] : column, shift = tree.shifts[matrix];
  const int own = column % int(level.size), rows = is_last ? tree.n : level.size, all_rows = is_last ? rows : tree.places;
  const Index side_stride = tree.batch * all_rows * level.pitch;
  Real* entry = level.columns + (matrix * all_rows + column - own) * level.pitch + own;
  int row = 0;
  if (exists) {
    const Merge merge = tree.merge(matrix, shift, place, level.size);
    Node node = tree.nodes[matrix * tree.places + place];
    const Column vectors(merge, node);
    if (!is_last) tree.hand_on(matrix, shift, place, level.size, node);
    // The compiler cannot know that the stores leave the terms alone, so several are read first.
    constexpr int kAtOnce = 8;
    for (; kSides && row < merge.count; row += kAtOnce) {
      Term terms[kAtOnce];
      UNROLLED for (int i = 0; i < kAtOnce; ++i) terms[i] = merge.terms[min(row + i, merge.count - 1)];
      UNROLLED for (int i = 0; i < kAtOnce; ++i)
        UNROLLED for (int side = 0; side < kSides; ++side) {
          const Real value = vectors.at(side, row + i, terms[i]);
          if (row + i < merge.count) entry[side * side_stride + (row + i) * level.pitch] = value;
        }
    }
    row = merge.count;
  }
  for (; kSides && row < rows; ++row)
    UNROLLED for (int side = 0; side < kSides; ++side) entry[side * side_stride + row * level.pitch] = 0;
}

extern "C" __global__ void stedc_level(const __grid_constant__ Level level) {
  const Tree& tree = level.tree;
  const Index task = Index(blockIdx.x) * blockDim.x + threadIdx.x, matrix = task / tree.places;
  const int place = task - matrix * tree.places;
  const bool is_last = level.size == tree.places;
  pdl_launch_dependents();
  pdl_wait();
  if (matrix >= tree.batch || (place >= tree.n && (is_last || level.phase != kColumns))) return;
  if (level.phase == kColumns) return write_column(level, matrix, place);

  const Merge merge = tree.merge(matrix, tree.shifts[matrix], place, level.size);
  Node node = tree.nodes[task];
  if (level.phase == kSolve) {
    merge.solve(node), tree.nodes[task] = node;
  } else {
    if (kSides || !is_last) merge.weigh(node), tree.nodes[task].later_weights = node.later_weights;
    if (is_last) sort(level, matrix, place, node);
  }
}
