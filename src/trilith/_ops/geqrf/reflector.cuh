// A Householder reflector I - tau v v^T, as LAPACK's larfg makes it. It takes a column (head, tail) to (beta, 0).
// The tail is scaled by a power of two before it is multiplied, also a subnormal one.
#include "_kernels/exponents.cuh"

class Reflector {
 public:
  Real beta, tau;

  // `squares` is the sum of those of the tail over 2^exponent. Without a tail it is the identity.
  Reflector(Real head, Real squares, int exponent) {
    larger = max(exponent, scaling_exponent(head)), shrink = power_of_two_or_zero(exponent - larger);
    const Real scaled = scaled_by(head, -larger), sum = fma(scaled, scaled, squares * shrink * shrink);
    const Real norm = root_from_reciprocal(sum, reciprocal_root(sum)), opposite = head < 0 ? -norm : norm;
    const bool is_identity = squares == 0;
    divisor = is_identity ? 1 : scaled + opposite;
    tau = is_identity ? 0 : ordinary_quotient(divisor, opposite);
    beta = is_identity ? head : scaled_by(-opposite, larger);
  }

  // Entries of the tail become those of v, whose head is 1.
  template <int kCount> void normalise(Real (&tail)[kCount]) const {
    UNROLLED for (Real& entry : tail) entry = ordinary_quotient(scaled_by(entry, -larger), divisor);
  }

  // tau v^T c, for a column with this head, whose tail has this product with ours over 2^exponent.
  Real weight(Real head, Real product) const {
    return tau == 0 ? 0 : tau * (head + ordinary_quotient(product * shrink, divisor));
  }

 private:
  int larger;  // of the head's exponent and the tail's
  Real shrink, divisor;
};
