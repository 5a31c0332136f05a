// Refinement's pass over the matrix. A thread block takes 32 rows, and its warps take their squares in turn.
#include "_ops/gesv/refinement.cuh"

constexpr int kWarps = WARPS;

// A residual may be this many eps of abs(A) abs(x) + abs(b). Its own rounding is about one.
constexpr double kBound = 4 * 0x1p-52;

// Rounding the matrix to float32 leaves a residual of at most 2^-24 of that.
constexpr double kRough = 0x1p-19;

// After the first step, each row of the probe gains this share of its own terms. Or a row in large units would hide it
// under the bound. The share is below float32's rounding, so that it costs no further step.
constexpr double kProbeShare = 0x1p-26;

using Square = double[kWarp][kWarp + 1];  // padded against bank conflicts

struct SharedStorage {
  Square squares[kWarps];
};

struct Strip {
  Index matrix;
  int top;

  explicit Strip(const Refinement& problem) {
    const unsigned strips = divide_up(problem.a.rows, kWarp);
    matrix = blockIdx.x / strips, top = blockIdx.x % strips * kWarp;
  }

  // Calls `visit(left, square)` for this warp's squares that have entries which count. Their others are zero.
  template <class Visit> void for_each_square(const Views& matrices, Visit visit) const {
    if (matrices.is_empty()) return;
    const View a = matrices.view(matrix);
    Square& square = shared_memory<SharedStorage>().squares[warp_in_block()];
    const int first = max(top + a.lowest, 0) / kWarp * kWarp, end = min(top + kWarp + a.highest, a.columns);
    for (int left = first + warp_in_block() * kWarp; left < end; left += kWarps * kWarp) {
      a.from(top, left).for_each<kWarp>(
          [&](int row, int column, const double* entry, bool counts) { square[row][column] = counts ? *entry : 0; });
      if (const int next = left + kWarps * kWarp; next + kWarp <= end && top + kWarp <= a.rows) {
        const View ahead = a.from(top, next);
        const double* line = ahead.is_row_major() ? ahead.address(lane(), 0) : ahead.address(0, lane());
        prefetch_to_l2(line), prefetch_to_l2(line + 16);
      }
      __syncwarp();
      visit(left, square);
      __syncwarp();
    }
  }
};

// b - A x, and whether each row of it is within its bound.
extern "C" __global__ void __launch_bounds__(kWarps * kWarp) residual(const __grid_constant__ Refinement problem) {
  pdl_wait();
  const Strip strip(problem);
  if (problem.status[strip.matrix] != kRefining) return;
  const int n = problem.a.rows, row = strip.top + lane();

  double sums[kVectors] = {}, sizes[kVectors] = {};
  const auto add = [&](int left, const Square& square) {
    double parts[kVectors] = {};  // short sums round less
#pragma unroll 8
    for (int column = 0; column < kWarp; ++column) {
      const double entry = square[lane()][column];
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        const double x = problem.x[problem.start_of(strip.matrix, v) + min(left + column, n - 1)];
        parts[v] = fma(entry, x, parts[v]), sizes[v] = fma(fabs(entry), fabs(x), sizes[v]);
      }
    }
    UNROLLED for (int v = 0; v < kVectors; ++v) sums[v] += parts[v];
  };
  strip.for_each_square(problem.a, add);
  strip.for_each_square(problem.mirror, add);

  Square(&squares)[kWarps] = shared_memory<SharedStorage>().squares;
  double* own = squares[warp_in_block()][lane()];
  UNROLLED for (int v = 0; v < kVectors; ++v) own[v] = sums[v], own[kVectors + v] = sizes[v];
  __syncthreads();
  for (int v = warp_in_block(); v < kVectors && row < n; v += kWarps) {
    double left_over = problem.side(strip.matrix, row, v), size = fabs(left_over);
    for (const Square& square : squares) left_over -= square[lane()][v], size += square[lane()][kVectors + v];
    Progress& progress = problem.progress[strip.matrix * kVectors + v];
    if (problem.step == 1 && fabs(left_over) > kRough * size) progress.is_rough = 1;
    if (v == kProbe && problem.step == 1) {
      const double gain = pseudo_random(row) * kProbeShare * size;
      problem.probe_at(strip.matrix, row) += gain, left_over += gain;
    }
    problem.residual[problem.start_of(strip.matrix, v) + row] = left_over;
    if (!(fabs(left_over) <= kBound * size && is_finite(size))) progress.last_step_outside = problem.step;
  }
}
