// Batches of matrices with at most 256 entries. A thread has one entry of each operand, so that memory is read and
// written in order, in each of a few members.
#include "_ops/gemm/kernels/problem.cuh"

constexpr int kThreads = THREADS, kPasses = PASSES;

// How neighbouring threads go over a matrix, and then on to the next member.
struct Walk {
  FIELDS_OF(Walk, goes_down, inner, outer);

  struct Place {
    int row, column, member;
  };

  Place own() const {
    unsigned member = threadIdx.x;
    const int first = inner.take_from(member), second = outer.take_from(member);
    return {goes_down ? first : second, goes_down ? second : first, int(member)};
  }
};

struct TinyGemm { FIELDS_OF(TinyGemm, problem, over_a, over_b, over_out, pass_members); };

// An operand's rows, at an odd pitch that spreads them over the banks.
using Rows = Scalar[kPasses][kThreads * 3 / 2];

struct SharedStorage {
  Rows a, b;
};
static_assert(sizeof(SharedStorage) == SHARED_BYTES);

// Calls `visit(pass, member)` for a thread's members.
template <class Visit> void for_each_member(const TinyGemm& arguments, int own, Visit visit) {
  const int each = arguments.pass_members, first = blockIdx.x * kPasses * each + own;
  const int end = own < each ? arguments.problem.members.value : 0;
  UNROLLED for (int pass = 0; pass < kPasses; ++pass)
    if (first + pass * each < end) visit(pass, arguments.problem.member_at(first + pass * each));
}

struct Loaded {
  Scalar entries[kPasses] = {};
  int place = -1;

  Loaded(const TinyGemm& arguments, const Factor& factor, const Walk& walk, int rows) {
    const auto [row, k, own] = walk.own();
    if (own < int(arguments.pass_members)) place = (own * rows + row) * (int(arguments.problem.depth) | 1) + k;
    const Index offset = factor.offset_of(row, k);
    for_each_member(arguments, own, [&](int pass, const Member& member) {
      entries[pass] = widen(factor.of(member).data[offset]);
    });
  }

  void store(Rows& to) const {
    if (place < 0) return;
    UNROLLED for (int pass = 0; pass < kPasses; ++pass) to[pass][place] = entries[pass];
  }
};

extern "C" __global__ void __launch_bounds__(kThreads) gemm_tiny(const __grid_constant__ TinyGemm arguments) {
  const CudaProblem& problem = arguments.problem;
  SharedStorage& shared = shared_memory<SharedStorage>();
  const int rows = problem.rows, columns = problem.columns, depth = problem.depth;
  pdl_wait();
  pdl_launch_dependents();
  const Loaded a(arguments, problem.a, arguments.over_a, rows), b(arguments, problem.b, arguments.over_b, columns);
  a.store(shared.a), b.store(shared.b);
  __syncthreads();

  const Walk::Place place = arguments.over_out.own();
  const int row = place.row, column = place.column;
  if (place.member >= int(arguments.pass_members) || !in_triangle(row, column, problem.out_triangle)) return;
  const int left = (place.member * rows + row) * (depth | 1), right = (place.member * columns + column) * (depth | 1);
  const int end = problem.a_triangle > 0 ? min(row + 1, depth) : depth;
  Scalar sums[kPasses] = {};
#pragma unroll 1
  for (int k = problem.a_triangle < 0 ? row : 0; k < end; ++k)
    UNROLLED for (int pass = 0; pass < kPasses; ++pass)
      sums[pass] = fma(shared.a[pass][left + k], shared.b[pass][right + k], sums[pass]);

  const OUT& out = problem.epilogue.out;
  const Index offset = out.offset_of(row, column);
  for_each_member(arguments, place.member, [&](int pass, const Member& member) {
    sums[pass] = problem.epilogue.of(member).result_at(row, column, sums[pass]);
  });
  for_each_member(arguments, place.member, [&](int pass, const Member& member) {
    out.of(member).data[offset] = narrowed(sums[pass], 0).at[0];
  });
}
