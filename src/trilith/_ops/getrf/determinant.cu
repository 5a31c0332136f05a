// Determinants from LU's diagonal and pivots, and the powers of two by which the rows were scaled before. So many
// neighbouring threads take a matrix.
#include "_kernels/view.cuh"

struct Determinants {
  FIELDS_OF(Determinants, diagonal, scales, pivots, pivots_batch_stride, pivots_row_stride, det, sign, logabsdet, batch,
            lanes);
};

// A product whose exponent is kept apart, so that it cannot overflow or underflow on the way.
struct Scaled {
  double mantissa = 1;
  Index exponent = 0;

  void multiply(double factor) {
    int of_factor, of_product;
    mantissa = frexp(mantissa * frexp(factor, &of_factor), &of_product);
    exponent += of_factor + of_product;
  }

  double value() const { return ldexp(mantissa, int(max(Index(-4000), min(exponent, Index(4000))))); }

  // The mantissa is brought close to 1, so that a result near zero is no difference of larger terms.
  double log_of_magnitude() const {
    const bool is_doubled = fabs(mantissa) < 0.75;
    return log(fabs(mantissa) * (1 + is_doubled)) + (exponent - is_doubled) * 0.69314718055994531;
  }
};

extern "C" __global__ void lu_determinant(const __grid_constant__ Determinants problem) {
  const int lanes = problem.lanes, own = threadIdx.x % lanes;
  const Index matrix = Index(blockIdx.x) * (blockDim.x / lanes) + threadIdx.x / lanes;
  const bool exists = matrix < problem.batch;
  pdl_launch_dependents();
  pdl_wait();

  const View diagonal = problem.diagonal.view(matrix), scales = problem.scales.view(matrix);
  const int* pivots = problem.pivots + matrix * problem.pivots_batch_stride;
  Scaled product;
  for (int row = own; exists && row < diagonal.rows; row += lanes) {
    const double entry = *diagonal.address(row, 0);
    product.multiply(pivots[row * problem.pivots_row_stride] == row + 1 ? entry : -entry);
    product.exponent -= exponent_of(*scales.address(row, 0));
  }
  for (int distance = lanes / 2; distance; distance /= 2) {
    product.exponent += from_lane(lane() ^ distance, product.exponent);
    product.multiply(from_lane(lane() ^ distance, product.mantissa));
  }
  if (own || !exists) return;
  problem.det[matrix] = product.value();
  problem.sign[matrix] = product.mantissa > 0 ? 1 : product.mantissa < 0 ? -1 : fabs(product.mantissa);
  problem.logabsdet[matrix] = product.log_of_magnitude();
}
