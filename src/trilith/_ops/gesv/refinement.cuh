// What the kernels of iterative refinement share. Each system has kVectors vectors: the caller's, and then a probe.
//
// The caller's alone could converge although the matrix is singular or indefinite, and that would go unreported.
#include "_kernels/view.cuh"

constexpr int kVectors = VECTORS, kProbe = kVectors - 1;

enum Status : int { kRefining, kAccepted, kGivenUp };

// Of one vector. It starts as zeros.
struct Progress {
  double correction, solution;  // their largest magnitudes
  double contraction;           // the latest correction over the one before
  int exponent;                 // by which the residual was scaled down, before it was rounded
  int last_step_outside;        // at which some row's residual was over its bound
  int is_rough;                 // the first solution's residual was far more than the matrix's rounding would leave
};
static_assert(sizeof(Progress) == PROGRESS_BYTES);

struct Refinement {
  FIELDS_OF(Refinement, a, mirror, b, out, info, demoted_info, probe, x, residual, rounded,
            progress, status, goes_on, falls_back, step);

  // Where a vector starts in x, residual and rounded.
  Index start_of(Index matrix, int vector) const { return (matrix * kVectors + vector) * a.rows; }

  double& probe_at(Index matrix, int row) const { return probe[matrix * a.rows + row]; }

  double side(Index matrix, int row, int vector) const {
    return vector == kProbe ? probe_at(matrix, row) : *b.view(matrix).address(row, vector);
  }
};

// Between -1 and 1.
inline double pseudo_random(int row) {
  unsigned bits = (row + 1) * 2654435761u;
  bits = (bits ^ bits >> 15) * 2246822519u;
  return int(bits ^ bits >> 13) * 0x1p-31;
}
