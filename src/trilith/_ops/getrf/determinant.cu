// Determinants from LU's diagonal and pivots, and the powers of two by which the rows were scaled before. LANES
// neighbouring threads take a matrix.
#include "_kernels/view.cuh"

constexpr int kLanes = LANES;

struct Determinants {
  FIELDS_OF(Determinants, diagonal, scales, pivots, pivots_batch_stride, pivots_row_stride, det, sign, logabsdet, batch);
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
  const Index matrix = (Index(blockIdx.x) * blockDim.x + threadIdx.x) / kLanes;
  const int own = threadIdx.x % kLanes;
  pdl_launch_dependents();
  pdl_wait();
  if (matrix >= problem.batch) return;

  const View diagonal = problem.diagonal.view(matrix), scales = problem.scales.view(matrix);
  const int* pivots = problem.pivots + matrix * problem.pivots_batch_stride;
  Scaled product;
  for (int row = own; row < diagonal.rows; row += kLanes) {
    const double entry = *diagonal.address(row, 0);
    product.multiply(pivots[row * problem.pivots_row_stride] == row + 1 ? entry : -entry);
    product.multiply(1 / *scales.address(row, 0));
  }
  UNROLLED for (int distance = kLanes / 2; distance; distance /= 2) {
    product.exponent += from_lane(own ^ distance, product.exponent);
    product.multiply(from_lane(own ^ distance, product.mantissa));
  }
  if (own) return;
  problem.det[matrix] = product.value();
  problem.sign[matrix] = product.mantissa > 0 ? 1 : product.mantissa < 0 ? -1 : fabs(product.mantissa);
  problem.logabsdet[matrix] = product.log_of_magnitude();
}
