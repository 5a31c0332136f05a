// What the leaves and the levels above them share. A matrix has `places` for its n values, a whole number of merges.
#include "_ops/lascl/scale.cuh"
#include "_ops/stedc/merge.cuh"

constexpr int kSides = VECTORS * (1 + kSingular);

struct Tree {
  FIELDS_OF(Tree, d, e, shifts, nodes, poles, roots, terms, batch, n, places);

  Diagonals diagonals(Index matrix, int shift) const { return {d + matrix * n, e + matrix * n, int(n), shift}; }

  // The one of this size that a place belongs to.
  Merge merge(Index matrix, int shift, int place, int size) const {
    const int start = place - place % size;
    const Index first = matrix * places + start;
    return {diagonals(matrix, shift), start, size / 2, min(size, int(n) - start), place - start,
            poles + first, roots + first, terms + first};
  }

  // For the merge above one of this size.
  void hand_on(Index matrix, int shift, int place, int size, const Node& node) const {
    nodes[matrix * places + place] = node;
    merge(matrix, shift, place, 2 * size).pose(node);
  }
};
