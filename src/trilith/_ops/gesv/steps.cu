// Refinement's work on vectors, and its decisions. A thread block takes a system.
#include "_ops/gesv/refinement.cuh"

constexpr int kThreads = THREADS;

// Corrections that shrink less have met the floor of rounding, or else would take longer than a float64 factor.
constexpr double kSlowContraction = 1. / 32;

// A small residual is not enough: what iteration leaves lies along the smallest singular vectors, unlike rounding.
constexpr double kNegligibleError = 0x1p-46;

// Where elimination's own rounding dominates, a float64 factor would have 2^-29 of the float32 one's error. Such a
// correction leaves a quarter of that.
constexpr double kNegligibleCorrection = 0x1p-31;

struct SharedStorage {
  unsigned largest[kThreads / kWarp];
};

// The largest magnitude of `entry(row)`, to 20 bits. It goes by bits, so NaN is not lost.
template <class Entry> double largest_of(int rows, Entry entry) {
  unsigned(&of_warps)[kThreads / kWarp] = shared_memory<SharedStorage>().largest;
  unsigned largest = 0;
  for (int row = threadIdx.x; row < rows; row += kThreads)
    largest = max(largest, unsigned(__double_as_longlong(entry(row)) >> 32) & 0x7fffffff);
  largest = __reduce_max_sync(kAllLanes, largest);
  __syncthreads();
  if (lane() == 0) of_warps[threadIdx.x / kWarp] = largest;
  __syncthreads();
  for (const unsigned each : of_warps) largest = max(largest, each);
  return __longlong_as_double(Index(largest) << 32);
}

// Residuals shrink, and need not be in float32's range to begin with. So they are scaled before they are rounded.
inline void go_on(const Refinement& problem) {
  const int n = problem.a.rows;
  for (int v = 0; v < kVectors; ++v) {
    const Index start = problem.start_of(blockIdx.x, v);
    int exponent;
    frexp(largest_of(n, [&](int row) { return problem.residual[start + row]; }), &exponent);
    for (int row = threadIdx.x; row < n; row += kThreads)
      problem.rounded[start + row] = ldexp(problem.residual[start + row], -exponent);
    if (threadIdx.x == 0) problem.progress[Index(blockIdx.x) * kVectors + v].exponent = exponent;
  }
  if (threadIdx.x == 0) *problem.goes_on = 1;
}

inline void end_as(Status status, const Refinement& problem) {
  if (threadIdx.x) return;
  problem.status[blockIdx.x] = status;
  if (status == kGivenUp) *problem.falls_back = 1;
}

extern "C" __global__ void __launch_bounds__(kThreads) start_refining(const __grid_constant__ Refinement problem) {
  pdl_wait();
  for (int row = threadIdx.x; row < problem.a.rows; row += kThreads) {
    problem.probe_at(blockIdx.x, row) = pseudo_random(row);
    for (int v = 0; v < kVectors; ++v) {
      const Index at = problem.start_of(blockIdx.x, v) + row;
      problem.x[at] = problem.rounded[at] = 0, problem.residual[at] = problem.side(blockIdx.x, row, v);
    }
  }
  if (problem.demoted_info[blockIdx.x]) end_as(kGivenUp, problem);
  else go_on(problem);
}

// Adds the float32 solution for the rounded residual, which has taken its place.
extern "C" __global__ void __launch_bounds__(kThreads) add_correction(const __grid_constant__ Refinement problem) {
  pdl_wait();
  if (problem.status[blockIdx.x] != kRefining) return;
  for (int v = 0; v < kVectors; ++v) {
    Progress& progress = problem.progress[Index(blockIdx.x) * kVectors + v];
    const Index start = problem.start_of(blockIdx.x, v);
    const int exponent = progress.exponent;
    const auto change = [&](int row) { return ldexp(double(problem.rounded[start + row]), exponent); };
    const double correction = largest_of(problem.a.rows, change);
    const double solution = largest_of(problem.a.rows, [&](int row) { return problem.x[start + row] += change(row); });
    if (threadIdx.x) continue;
    progress.contraction = correction / progress.correction;
    progress.correction = correction, progress.solution = solution;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) judge_residual(const __grid_constant__ Refinement problem) {
  pdl_wait();
  const bool has_ended = problem.status[blockIdx.x] != kRefining;
  __syncthreads();
  if (has_ended) return;
  bool is_done = true, is_hopeless = false;
  for (int v = 0; v < kVectors; ++v) {
    const Progress& progress = problem.progress[Index(blockIdx.x) * kVectors + v];
    const bool is_within = progress.last_step_outside != problem.step;
    const bool is_slow = problem.step > 1 && !(progress.contraction <= kSlowContraction);
    const bool is_near = progress.correction * progress.contraction <= kNegligibleError * progress.solution ||
                         (progress.is_rough && progress.correction <= kNegligibleCorrection * progress.solution);
    is_done &= is_within && (is_slow || is_near);
    is_hopeless |= is_slow && !is_within;
  }
  if (is_done) end_as(kAccepted, problem);
  else if (is_hopeless || problem.step == MAX_STEPS) end_as(kGivenUp, problem);
  else go_on(problem);
}

// It comes after the float64 solve, so that a system's result does not depend on whether its neighbours needed that.
extern "C" __global__ void __launch_bounds__(kThreads) deliver_refined(const __grid_constant__ Refinement problem) {
  pdl_wait();
  if (problem.status[blockIdx.x] != kAccepted) return;
  const View out = problem.out.view(blockIdx.x);
  for (int v = 0; v < kProbe; ++v)
    for (int row = threadIdx.x; row < out.rows; row += kThreads)
      *out.address(row, v) = problem.x[problem.start_of(blockIdx.x, v) + row];
  if (threadIdx.x == 0) problem.info[blockIdx.x] = 0;
}
