// The rotations that make a 2x2 block diagonal. Entries are scaled so that their squares are in range.
#include "_kernels/real.cuh"

constexpr int kLargestExponent = kIs<float> ? 50 : 480;  // of a matrix's entries
constexpr Real kNegligible = kIs<float> ? 0x1p-50 : 0x1p-480;

// Judged by its own row and column, so that a graded matrix keeps its small values.
inline bool is_significant(Real entry, Real first_diagonal, Real second_diagonal) {
  constexpr Real kRounding = kIs<float> ? 0x1p-24 : 0x1p-53;
  return fabs(entry) > kNegligible && entry * entry > kRounding * kRounding * fabs(first_diagonal * second_diagonal);
}

// With the sign of x, and never zero.
inline Real signed_length(Real x, Real y) {
  const Real squares = fma(x, x, fma(y, y, kNegligible * kNegligible * Real(0x1p-24)));
  return copysign(root_from_reciprocal(squares, reciprocal_root(squares)), x);
}

// Of half the angle from the nearer half of the x axis to (x, y).
inline Real half_tangent_of(Real x, Real y) { return ordinary_quotient(y, x + signed_length(x, y)); }

// Rutishauser's form. A cosine that rounds to 1 would make every small rotation stretch its vectors.
struct alignas(2 * sizeof(Real)) Rotation {
  Real sine, half_tangent;

  static Rotation onto_axis(Real x, Real y) {
    return {ordinary_quotient(y, signed_length(x, y)), half_tangent_of(x, y)};
  }

  void apply(Real& x, Real& y) const {
    const Real rotated = fma(sine, fma(-half_tangent, x, y), x);
    y = fma(-sine, fma(half_tangent, y, x), y), x = rotated;
  }
};

struct Diagonalised {
  Rotation of_rows, of_columns;
  Real first, second;

  static Diagonalised symmetric(Real a, Real b, Real d) {
    const Real tangent = half_tangent_of((a - d) / 2, b);
    const Rotation rotation = Rotation::onto_axis(1, tangent);
    return {rotation, rotation, fma(tangent, b, a), fma(-tangent, b, d)};
  }

  // [a b; c d] is a multiple of a rotation plus one of a reflection. The two sides turn by the mean of their angles,
  // and by half the difference.
  static Diagonalised general(Real a, Real b, Real c, Real d) {
    const Real skew = (c - b) / 2, mean = (c + b) / 2;
    const Real turn = half_tangent_of((a + d) / 2, skew), mirror = half_tangent_of((a - d) / 2, mean);
    Real first = a + fma(turn, skew, mirror * mean), second = d + fma(turn, skew, -mirror * mean);
    const bool first_leads = fabs(first) >= fabs(second), rows_lead = (turn < 0) == (mirror < 0);

    // In a graded block the lesser value and the lesser angle would be lost to cancellation. So they follow the others.
    const Real quotient = ordinary_quotient(fma(a, d, -b * c), first_leads ? first : second);
    if (8 * fabs(second) < fabs(first)) second = quotient;
    else if (8 * fabs(first) < fabs(second)) first = quotient;
    const Rotation larger = Rotation::onto_axis(1 - fabs(turn * mirror), mirror + (rows_lead ? turn : -turn));
    Real above = rows_lead ? b : c, below = rows_lead ? c : b;
    larger.apply(a, below), larger.apply(above, d);
    const Rotation lesser = Rotation::onto_axis(first_leads ? a : d, first_leads ? above : -below);
    return {rows_lead ? larger : lesser, rows_lead ? lesser : larger, first, second};
  }
};
