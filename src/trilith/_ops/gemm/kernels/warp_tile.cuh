// From a warp's blocks of sums to the result in memory. They lie kAcross to a row, from the corner at (top, left) on.
#include "_ops/gemm/kernels/tiles.cuh"

// A block whose Inf and NaN are summed again, term by term in FP64. The zeros beside a's triangle are no terms.
inline Fragment redone(Fragment block, const CudaProblem& problem, const WorkTile& task, int top, int left) {
  constexpr int kAtOnce = 4;
  const Factor a = problem.a.of(task.member), b = problem.b.of(task.member);
  const int rows = problem.rows, columns = problem.columns;
  double sums[2][4];
  for_each_entry([&](int r, int c) {
    const bool is_inside = top + fragment_row(r) < rows && left + sum_column(c) < columns;
    sums[r][c] = is_inside && !is_finite(block.at[r][c]) ? 0 : not_a_number();
  });
#pragma unroll 1
  for (int first = task.first_depth; first < task.end_depth; first += kAtOnce) {
    bool is_settled = true;  // NaN stays NaN
    for_each_entry([&](int r, int c) { is_settled &= sums[r][c] != sums[r][c]; });
    if (is_settled) break;
    UNROLLED for (int i = 0; i < kAtOnce; ++i)
      for_each_entry([&](int r, int c) {
        const int row = min(top + fragment_row(r), rows - 1), k = min(first + i, task.end_depth - 1);
        const double x = a.at(row, k), y = b.at(min(left + sum_column(c), columns - 1), k);
        if (k == first + i && in_triangle(row, k, problem.a_triangle)) sums[r][c] = fma(x, y, sums[r][c]);
      });
  }
  for_each_entry([&](int r, int c) { block.at[r][c] = is_finite(block.at[r][c]) ? block.at[r][c] : sums[r][c]; });
  return block;
}

template <int kAcross, int kBlocks>
void redo_not_finite(Fragment (&blocks)[kBlocks], const CudaProblem& problem, const WorkTile& task, int top, int left) {
  Real zero = 0;
  UNROLLED for (const Fragment& block : blocks)
    for_each_entry([&](int r, int c) { zero = fma(block.at[r][c], Real(0), zero); });
  if (!any_lane(zero != 0)) return;
  Fragment indexed[kBlocks];  // in local memory, so that the loop need not be unrolled
  UNROLLED for (int i = 0; i < kBlocks; ++i) indexed[i] = blocks[i];
#pragma unroll 1
  for (int i = 0; i < kBlocks; ++i)
    indexed[i] = redone(indexed[i], problem, task, top + i / kAcross * kBlock, left + i % kAcross * kBlock);
  __syncwarp();
  UNROLLED for (int i = 0; i < kBlocks; ++i) blocks[i] = indexed[i];
}

// Up to two blocks on their way out, for results that have no aligned runs. Neighbouring lanes then write neighbouring
// entries: a part of a sector costs L2 more than a whole one.
struct StagedResults {
  Scalar entries[kBlock][kWarp + 1];

  void write(const OUT& out, const CudaProblem& problem, int top, int left, int width) const {
    const bool goes_down = out.row_stride < out.column_stride;
    const int own_row = goes_down ? lane() % kBlock : 0, own_column = goes_down ? lane() / kBlock : lane();
    const int down = goes_down ? 0 : 1, across = goes_down ? 2 : 0;
    const int rows = min(+kBlock, int(problem.rows) - top), columns = min(width, int(problem.columns) - left);
    OUT::Entry* to = out.data + out.offset_of(top + own_row, left + own_column);
#pragma unroll 8
    for (int pass = 0; pass < kBlock; ++pass, to += out.offset_of(down, across)) {
      const int row = own_row + pass * down, column = own_column + pass * across;
      const OUT::Entry entry = narrowed(entries[row][column], 0).at[0];
      if (row < rows && column < columns && in_triangle(top + row, left + column, problem.out_triangle)) *to = entry;
    }
  }
};

// A strip's loads all come before its stores, which they could not overtake.
template <int kAcross, int kBlocks>
void store_blocks(Fragment (&blocks)[kBlocks], const CudaProblem& problem, const WorkTile& task, int top, int left,
                  StagedResults& staged) {
  using Results = Run<Run<OUT::Entry, 2>, kRunColumns / 2>;
  const CudaEpilogue epilogue = problem.epilogue_of(task.member, task.part);
  const OUT& out = epilogue.out;
  const int rows = problem.rows, columns = problem.columns;
  const Index odd = Index(out.data) | (out.row_stride | columns) * sizeof(OUT::Entry);
  const bool has_runs = out.column_stride == 1 && odd % sizeof(Results) == 0 && problem.out_triangle == 0;

  UNROLLED for (int strip = 0; strip < kBlocks / kAcross; ++strip, top += kBlock) {
    Scalar values[kAcross][2][4];
    UNROLLED for (int j = 0; j < kAcross; ++j)
      for_each_entry([&](int r, int c) {
        const int row = min(top + fragment_row(r), rows - 1);
        const int column = min(left + j * kBlock + sum_column(c), columns - 1);
        values[j][r][c] = epilogue.result_at(row, column, blocks[strip * kAcross + j].at[r][c]);
      });

    if (has_runs) {
      UNROLLED for (int j = 0; j < kAcross; ++j)
        for_each_entry([&](int r, int c) {
          const auto& v = values[j][r];
          const int row = top + fragment_row(r), column = left + j * kBlock + sum_column(c);
          if (c % kRunColumns || row >= rows || column >= columns) return;
          Results* to = aligned_as<Results>(out.data + row * out.row_stride + column);
          Results run;
          UNROLLED for (int i = 0; i < kRunColumns / 2; ++i)
            run.at[i] = narrowed(v[(c + i) % 4], v[(c + i + kRunColumns / 2) % 4]);
          *to = run;
        });
    } else {
      constexpr int kTogether = kAcross > 1 ? 2 : 1;
      UNROLLED for (int first = 0; first < kAcross; first += kTogether) {
        __syncwarp();
        UNROLLED for (int j = 0; j < kTogether; ++j)
          for_each_entry([&](int r, int c) {
            staged.entries[fragment_row(r)][j * kBlock + sum_column(c)] = values[first + j][r][c];
          });
        __syncwarp();
        staged.write(out, problem, top, left + first * kBlock, kTogether * kBlock);
      }
    }
  }
}
