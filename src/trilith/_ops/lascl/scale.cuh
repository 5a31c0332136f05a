// What lascl.cu did to a matrix, and so what its eigenvalues or singular values need.
#include "_kernels/exponents.cuh"

enum Info { kFine, kNotFinite, kNotConverged };

struct Scale {
  int exponent;  // of the matrix's largest entry

  // Notes count from kLeastExponent, so that they can start as zeros. Without any, nothing was done.
  static Scale noted(const int* notes, Index matrix) { return {notes ? notes[matrix] + kLeastExponent : 0}; }

  // If not, the matrix became zero, so that it takes its neighbours' way through every kernel.
  bool is_finite() const { return exponent <= kBias; }

  // The matrix was divided by two to this power.
  int shift() const { return -kLeftAlone <= exponent && exponent <= kLeftAlone ? 0 : exponent; }

 private:
  static constexpr int kLeftAlone = 16;
};
