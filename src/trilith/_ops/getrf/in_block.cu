// A panel that one thread block holds. A team is a warp, and publishes each column in shared memory as it is made. No
// barrier spans the block, and rows are written where the swaps put them.
#include "_ops/getrf/columns.cuh"

struct Published {
  Real multipliers[kDepth][kWarp];
  Mbarrier ready;
  int pivot;
};

struct Team {
  Owned pivot_rows[2];  // two in turn, which saves a barrier a step
  Published columns[kOwned];
};
static_assert(sizeof(Team) == TEAM_BYTES);

extern "C" __global__ void __launch_bounds__(MOST_WARPS * kWarp) lu_in_block(const __grid_constant__ LuPanel panel) {
  Team* teams = &shared_memory<Team>();
  Team& own = teams[warp_in_block()];
  const int first = warp_in_block() * kOwned, steps = panel.steps();
  if (lane() < kOwned) own.columns[lane()].ready.init(1);
  __syncthreads();
  pdl_wait();
  pdl_launch_dependents();

  Columns<kDepth> columns(panel.a.view(blockIdx.x), first, lane(), kWarp);
  const auto awaited = [&](unsigned step) -> const Published& {
    Published& column = teams[step / kOwned].columns[step % kOwned];
    column.ready.wait(0);
    return column;
  };
  const auto pivot_row_of = [&](int step, int pivot) {
    Owned& shared = own.pivot_rows[step % 2];
    columns.swap(step, pivot, [&](const Owned& row) { shared = row; });
    __syncwarp();
    return shared;
  };

#pragma unroll 1
  for (int step = 0; step < min(first, steps); ++step) {
    const Published& column = awaited(step);
    columns.eliminate(0, pivot_row_of(step, column.pivot), [&](int r) { return column.multipliers[r][lane()]; });
  }

  UNROLLED for (int c = 0; c < kOwned; ++c) {
    const int step = first + c;
    if (step >= steps) break;
    const int pivot = panel.is_pivoted ? columns.candidate_in(c).best_in_warp().position : step;
    const Owned pivot_row = pivot_row_of(step, pivot);
    columns.divide(c, pivot_row.at[c]);
    Published& column = own.columns[c];
    UNROLLED for (int r = 0; r < kDepth; ++r) column.multipliers[r][lane()] = columns.rows[r].at[c];
    __syncwarp();
    if (lane() == 0) {
      column.pivot = pivot, panel.record(blockIdx.x, step, pivot, pivot_row.at[c]);
      column.ready.arrive();
    }
    columns.eliminate(c + 1, pivot_row, [&](int r) { return columns.rows[r].at[c]; });
  }

#pragma unroll 1
  for (int step = first + kOwned; step < steps; ++step) columns.swap(step, awaited(step).pivot, [](const Owned&) {});
  __syncwarp();
  columns.store(panel.lu.view(blockIdx.x), first, [&](int r) { return columns.position_of(r); });
}
