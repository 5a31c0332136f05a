// Products that only wait for memory, without tensor cores: dot products, a matrix times a vector, and split-K's
// reduction, which is a product with ones.
//
// A task is one part of the depth of a few entries of one column. It gets one thread, or several neighbours that take
// its terms in turn.
#include "_ops/gemm/kernels/problem.cuh"

constexpr int kThreads = THREADS, kRunTerms = RUN_TERMS, kRows = GROUP_ROWS;

struct SimtGemm { FIELDS_OF(SimtGemm, problem, across, down, tasks, log2_lanes, is_reduction); };

using Sums = Run<Scalar, kRows>;

struct SharedStorage {
  Sums of_warps[kThreads / kWarp];
};

// A thread's terms. Without `b` it is all ones.
struct Terms {
  const Entry *a[kRows], *b;
  Index a_step, b_step;

  // Of the first kCount rows. A run's loads are all on their way at once.
  template <int kCount> Sums next_run(int terms) {
    Scalar left[kRunTerms][kCount], right[kRunTerms];
    UNROLLED for (int k = 0; k < kRunTerms; ++k) {
      right[k] = k < terms && b ? widen(b[k * b_step]) : 1;
      UNROLLED for (int i = 0; i < kCount; ++i) left[k][i] = k < terms ? widen(a[i][k * a_step]) : 0;
    }
    Sums sums = {};
    UNROLLED for (int i = 0; i < kCount; ++i) {
      UNROLLED for (int k = 0; k < kRunTerms; ++k) sums.at[i] = fma(left[k][i], right[k], sums.at[i]);
      a[i] += kRunTerms * a_step;
    }
    b += kRunTerms * b_step;
    return sums;
  }

  // Runs are added in FP64, so that errors do not grow with the depth.
  template <int kCount> Sums sum(int terms) {
    Sums sums = {};
    double totals[kCount] = {};
#pragma unroll 1
    for (; terms > 0; terms -= kRunTerms) {
      sums = next_run<kCount>(terms);
      UNROLLED for (int i = 0; i < kCount; ++i) totals[i] += sums.at[i];
    }
    UNROLLED for (int i = 0; i < kCount; ++i) sums.at[i] = totals[i];
    return sums;
  }
};

// The first of a task's threads gets their sums, always in the same order.
inline void sum_over(int lanes, Sums& sums) {
#pragma unroll 1
  for (int apart = min(lanes, kWarp) / 2; apart > 0; apart /= 2)
    UNROLLED for (Scalar& sum : sums.at) sum += from_lane(lane() ^ apart, sum);
  if (lanes <= kWarp) return;
  Sums* of_warps = shared_memory<SharedStorage>().of_warps + threadIdx.x / kWarp;
  if (lane() == 0) *of_warps = sums;
  __syncthreads();
  if (threadIdx.x & lanes - 1) return;
#pragma unroll 1
  for (int warp = 1; warp < lanes / kWarp; ++warp)
    UNROLLED for (int i = 0; i < kRows; ++i) sums.at[i] += of_warps[warp].at[i];
}

extern "C" __global__ void __launch_bounds__(kThreads, 3) gemm_simt(const __grid_constant__ SimtGemm arguments) {
  const CudaProblem& problem = arguments.problem;
  const int log2_lanes = arguments.log2_lanes, lanes = 1 << log2_lanes, own = threadIdx.x & lanes - 1;
  const unsigned task = blockIdx.x * (kThreads >> log2_lanes) + (threadIdx.x >> log2_lanes), tasks = arguments.tasks;
  unsigned part = min(task, tasks - 1);
  const int column = arguments.across.take_from(part), first_row = arguments.down.take_from(part);
  const Member member = problem.member_at(problem.members.take_from(part));
  // A task's rows lie far apart, so that neighbouring tasks have neighbouring ones.
  const int rows = problem.rows, apart = arguments.down.value, part_depth = problem.split_k.part_depth;
  const auto row_of = [&](int i) { return min(first_row + i * apart, rows - 1); };
  const Index first = Index(part) * part_depth + own;
  const int count = int(min(Index(part_depth - own), problem.depth - first)) + lanes - 1 >> log2_lanes;

  pdl_wait();
  pdl_launch_dependents();
  const Factor a = problem.a.of(member), b = problem.b.of(member);
  Terms terms = {{}, nullptr, a.column_stride << log2_lanes, 0};
  const Entry* corner = a.data + first * a.column_stride;
  if (arguments.is_reduction) corner += column;
  else terms.b = b.data + column * b.row_stride + first * b.column_stride, terms.b_step = b.column_stride << log2_lanes;
  UNROLLED for (int i = 0; i < kRows; ++i) {
    // Outside a triangle no partial sums were written, so the diagonal's stand in.
    const bool is_wanted = in_triangle(row_of(i), column, problem.out_triangle);
    terms.a[i] = corner + (is_wanted ? row_of(i) : min(column, rows - 1)) * a.row_stride;
  }
  Sums sums = rows == 1 ? terms.sum<1>(count) : terms.sum<kRows>(count);
  if (lanes > 1) sum_over(lanes, sums);
  if (task >= tasks || own > 0) return;

  const CudaEpilogue epilogue = problem.epilogue_of(member, part);
  UNROLLED for (int i = 0; i < kRows; ++i) sums.at[i] = epilogue.result_at(row_of(i), column, sums.at[i]);
  UNROLLED for (int i = 0; i < kRows; ++i) {
    const int row = first_row + i * apart;
    if (row < rows && in_triangle(row, column, problem.out_triangle))
      epilogue.out.data[epilogue.out.offset_of(row, column)] = narrowed(sums.at[i], 0).at[0];
  }
}
