// The rotations that make a 2x2 block diagonal. Entries are scaled so that their squares are in range.
#include "_kernels/real.cuh"

constexpr int kLargestExponent = kIs<float> ? 50 : 480;  // of a matrix's entries
constexpr Real kNegligible = kIs<float> ? 0x1p-50 : 0x1p-480;

constexpr Real kRounding = kIs<float> ? 0x1p-24 : 0x1p-53;

// An entry is judged by its own row and column, so that a graded matrix keeps its small values. Beside a zero it would
// never do, so the lesser diagonal entry counts as at least eps^2 times the other.
inline bool is_significant(Real entry, Real first_diagonal, Real second_diagonal) {
  const Real least = kRounding * fmax(fabs(first_diagonal), fabs(second_diagonal));
  const Real unit = fmax(fabs(first_diagonal * second_diagonal), least * least);
  return fabs(entry) > kNegligible & entry * entry > kRounding * kRounding * unit;
}

// Up to 1, and for an entry that is significant.
inline Real relative_size(Real entry, Real first_diagonal, Real second_diagonal) {
  return fabs(entry) * estimate_reciprocal(fmax(fabs(entry), fmax(fabs(first_diagonal), fabs(second_diagonal))));
}

// Among equal values, a slight entry asks for a wide turn. That would stir larger entries back into places that have
// been cleared, and make the convergence linear. So it waits until those are gone.
struct Patience {
  Real largest;  // relative size, at the sweep's start

  // For a turn whose tangent is y / x.
  bool postpones(Real x, Real y, Real diagonals) const {
    return y * y < largest * largest * Real(0x1p-13) * fabs(diagonals) && 8 * fabs(y) > fabs(x);
  }
};

// With the sign of x, and never zero.
inline Real signed_length(Real x, Real y) {
  const Real squares = fma(x, x, fma(y, y, kNegligible * kNegligible * kRounding));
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

// A block [a b; c d], and the rotations that made it.
struct Rotated {
  Real a, b, c, d;
  Rotation of_rows, of_columns;

  static Rotated symmetric(Real a, Real b, Real d, Patience patience) {
    const bool waits = patience.postpones((a - d) / 2, b, a * d);
    const Real tangent = waits ? 0 : half_tangent_of((a - d) / 2, b), rest = waits ? b : 0;
    const Rotation rotation = Rotation::onto_axis(1, tangent);
    return {fma(tangent, b, a), rest, rest, fma(-tangent, b, d), rotation, rotation};
  }

  // A block is a multiple of a rotation plus one of a reflection. The two sides turn by the mean of their angles, and by
  // half the difference.
  static Rotated general(Real a, Real b, Real c, Real d, Patience patience) {
    const Real skew = (c - b) / 2, mean = (c + b) / 2, sum = (a + d) / 2, difference = (a - d) / 2;
    const bool turn_waits = patience.postpones(sum, skew, a * d), mirror_waits = patience.postpones(difference, mean, a * d);
    const Real turn = turn_waits ? 0 : half_tangent_of(sum, skew);
    const Real mirror = mirror_waits ? 0 : half_tangent_of(difference, mean);
    Real first = a + fma(turn, skew, mirror * mean), second = d + fma(turn, skew, -mirror * mean);
    const bool first_leads = fabs(first) >= fabs(second), rows_lead = (turn < 0) == (mirror < 0);
    const Rotation larger = Rotation::onto_axis(fabs(1 - fabs(turn * mirror)), mirror + (rows_lead ? turn : -turn));
    Rotation lesser = turn == 0 ? larger : Rotation{-larger.sine, -larger.half_tangent};

    // In a graded block the lesser value and the lesser angle would be lost to cancellation. So they follow the others.
    if (turn != 0 && mirror != 0) {
      const Real quotient = ordinary_quotient(fma(a, d, -b * c), first_leads ? first : second);
      if (8 * fabs(second) < fabs(first)) second = quotient;
      else if (8 * fabs(first) < fabs(second)) first = quotient;
      Real above = rows_lead ? b : c, below = rows_lead ? c : b;
      larger.apply(a, below), larger.apply(above, d);
      lesser = Rotation::onto_axis(first_leads ? a : d, first_leads ? above : -below);
    }
    const Real skew_left = turn_waits ? skew : 0, mean_left = mirror_waits ? mean : 0;
    return {first, mean_left - skew_left, mean_left + skew_left, second, rows_lead ? larger : lesser, rows_lead ? lesser : larger};
  }
};
