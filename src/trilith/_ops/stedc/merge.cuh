// One merge of two neighbouring subproblems, a thread to each of their values. As in Gu and Eisenstat's method, z is
// computed again from the roots, which makes the vectors orthogonal however close those are.
//
// Nothing is sorted or packed: each value keeps its place. It is deflated if its z is negligible, or if a later place
// has the very same pole. So there is no serial scan, and no rotation.
//
// A tridiagonal matrix is torn by a term of rank one. A part of an upper bidiagonal one lacks its last row, unless that
// is the matrix's last. So its last value is zero, and its merge with the next part puts z in that row.
#include "_kernels/exponents.cuh"
#include "_ops/stedc/secular.cuh"

// A matrix's diagonal and off-diagonal.
struct Diagonals {
  const Real *d, *e;
  int n, shift;

  Real diagonal(int row) const { return scaled_by(d[row], shift); }
  Real beside(int row) const { return 0 <= row && row < n - 1 ? scaled_by(e[row], shift) : 0; }
};

// A value, and its (right) vector's entries in the subproblem's first and last rows.
struct alignas(16) Node {
  Real value, first, last;
  Real equal_weights, later_weights;  // of the poles that equal its own; of those among them that come later
  Real unused[3];

  static Node alone(const Diagonals& matrix, int row) {
    if (kSingular) return {row == matrix.n - 1 ? fabs(matrix.diagonal(row)) : 0, 1, 1};
    return {matrix.diagonal(row) - (fabs(matrix.beside(row - 1)) + fabs(matrix.beside(row))), 1, 1};
  }
};

// A deflated value has no offset.
struct alignas(16) Root {
  Point point;
  Real pole, rise;  // from the pole
};

struct alignas(16) Term {
  Real pole, z, first, last;
};

// Each of `pose`, `solve`, `weigh` and `Column` reads what the one before wrote in all threads.
struct Merge {
  Diagonals matrix;
  int start, half, count, own;  // `count` may be no more than `half`, and then nothing changes
  Pole* poles;
  Root* roots;
  Term* terms;

  // The row of z, in a bidiagonal matrix's merge.
  int joint() const { return kSingular && count > half ? half - 1 : -1; }

  // The second half counts first, so that of the poles at zero the joint's is the last.
  bool is_later(int place) const { return unsigned(place - half) > unsigned(own - half); }

  void pose(const Node& node) const {
    const Real coupling = this->coupling(), z = coupling * (own < half ? node.last : node.first);
    const Real at = rint(node.value * (1 / kTolerance)) * kTolerance;
    if (fabs(z) > kTolerance) poles[own] = {at, z * fabs(kSingular ? z : z / coupling)};
    else poles[own] = own == joint() ? Pole{0, copysign(kTolerance * kTolerance, z)} : Pole{kFar, 0};
  }

  void solve(Node& node) const {
    const Real at = poles[own].at;
    roots[own] = {{}, at};
    if (at == kFar) return;
    Real upper = kFar;
    const auto weights = sums_over<3>(count, [&](int place, Real* sums) {
      const Pole pole = poles[place];
      if (pole.at > at) upper = fmin(upper, pole.at);
      sums[0] += fabs(pole.weight);
      if (pole.at == at) sums[1] += fabs(pole.weight);
      if (pole.at == at & is_later(place)) sums[2] += fabs(pole.weight);
    });
    node.value = at, node.equal_weights = weights.at[1], node.later_weights = weights.at[2];
    if (node.later_weights > 0) return;
    const Point root = secular_root(poles, count, at, upper, weights.at[0]);
    roots[own] = {root, at, -root.from_pole(at)}, node.value = root.value();
    // The joint's z was raised if it was negligible. That should not raise a singular value of zero.
    if (own == joint() && node.value <= 2 * kTolerance)
      node.value *= fmin(fabs(coupling() * node.last) / kTolerance, Real(1));
  }

  // Loewner's formula. Most factors are near 1, and are rounded only as they join the product.
  void weigh(Node& node) const {
    const Pole pole = poles[own];
    Real product = 1;
#pragma unroll 8
    for (int place = 0; place < (pole.weight != 0 ? count : 0); ++place) {
      const Root root = roots[place];
      const Real reciprocal = root.pole == pole.at ? 1 : estimate_reciprocal(gap(root.pole, pole.at));
      const Real change = root.rise * reciprocal;
      const bool is_direct = root.rise != 0 && (root.pole == pole.at || change < Real(-0.5));
      product = is_direct ? product * (-root.point.from_pole(pole.at) * reciprocal) : fma(product, change, product);
    }
    const Real z = pole.weight != 0 ? sqrt(product * (fabs(pole.weight) / node.equal_weights)) : 0;
    if (pole.weight != 0) node.later_weights = product * (node.later_weights / node.equal_weights);
    terms[own] = {pole.at, copysign(z, pole.weight), own < half ? node.first : 0,
                  own >= half || count <= half ? node.last : 0};
  }

 private:
  Real coupling() const {
    if (count <= half) return 0;
    const Real beside = matrix.beside(start + half - 1);
    return own >= half ? beside : kSingular ? matrix.diagonal(start + half - 1) : fabs(beside);
  }
};

// A thread's column of the matrix that takes the halves' vectors to the merged ones. Side 1 is the left vectors'.
class Column {
 public:
  // The node's first and last entries become the merged vector's.
  Column(const Merge& merge, Node& node) : merge(merge), root(merge.roots[merge.own]) {
    const Real z = merge.terms[merge.own].z;
    const bool is_deflated = root.rise == 0;
    of_later = z != 0 && is_deflated ? -z / node.later_weights : 0, unit_place = is_deflated ? merge.own : -1;
    per_value = kSingular && !is_deflated ? 1 / root.point.value() : 0, left_share = is_deflated && root.pole != 0;
    left_place = is_deflated ? merge.own : merge.joint();
    at_left_place = is_deflated ? 1 : -root.point.offset * per_value;
    const auto sums = sums_over<4>(merge.count, [&](int place, Real* sum) {
      const Term term = merge.terms[place];
      const Real entry = unscaled(0, place, term), left = kSingular ? unscaled(1, place, term) : 0;
      sum[0] += entry * entry, sum[1] += left * left, sum[2] += term.first * entry, sum[3] += term.last * entry;
    });
    UNROLLED for (int side = 0; side <= kSingular; ++side) scales[side] = 1 / sqrt(sums.at[side]);
    node.first = sums.at[2] * scales[0], node.last = sums.at[3] * scales[0];
  }

  Real at(int side, int place, const Term& term) const { return unscaled(side, place, term) * scales[side]; }

 private:
  const Merge& merge;
  const Root root;
  int unit_place, left_place;
  Real of_later, per_value, left_share, at_left_place, scales[2];

  // Among equal poles, a deflated vector is orthogonal to the z of its own place and the later ones. A left
  // vector follows from the right one, but for one entry. At a value of zero, that is all of it.
  Real unscaled(int side, int place, const Term& term) const {
    const Real offset = root.point.offset, nearness = offset * estimate_reciprocal(root.point.from_pole(term.pole));
    const Real factor = root.rise != 0 ? nearness : term.pole == root.pole & merge.is_later(place) ? of_later : 0;
    const Real right = place == unit_place ? 1 : term.z * factor;
    if (side == 0) return right;
    return place == left_place ? at_left_place : fma(term.pole, per_value, left_share) * right;
  }
};
