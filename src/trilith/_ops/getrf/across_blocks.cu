// A taller panel, in place. A team is a thread block, and publishes its columns by storing them. Their rows stay where
// they were, so the panel's own swaps are still to be made.
#include "_ops/getrf/columns.cuh"

struct SharedStorage {
  Owned pivot_rows[2];  // two in turn, which saves a barrier a step
  Candidate candidates[kWarp];
  int ticket;
};

extern "C" __global__ void __launch_bounds__(MOST_WARPS * kWarp)
lu_across_blocks(const __grid_constant__ LuPanel panel) {
  SharedStorage& shared = shared_memory<SharedStorage>();
  pdl_wait();
  const BlockTeam team(panel, kOwned, shared.ticket);
  const View lu = panel.lu.view(team.matrix);
  const int first = team.first_column;
  Columns<1> columns(lu, first, threadIdx.x, blockDim.x);
  const auto pivot_row_of = [&](int step, int pivot) {
    Owned& place = shared.pivot_rows[step % 2];
    columns.swap(step, pivot, [&](const Owned& row) { place = row; });
    __syncthreads();
    return place;
  };

#pragma unroll 1
  for (int step = 0; step < first; ++step) {
    if (step % kOwned == 0) team.await(step + kOwned);
    Real multipliers[kDepth];
    UNROLLED for (int r = 0; r < kDepth; ++r)
      multipliers[r] = columns.is_open(r) ? *lu.address(columns.row_of(r), step) : 0;
    const Owned pivot_row = pivot_row_of(step, panel.position_at(team.matrix, step));
    columns.eliminate(0, pivot_row, [&](int r) { return multipliers[r]; });
  }

  UNROLLED for (int c = 0; c < kOwned; ++c) {
    const int step = first + c;
    if (step >= lu.columns) break;
    const int pivot = panel.is_pivoted ? columns.candidate_in(c).best_in_block(shared.candidates).position : step;
    const Owned pivot_row = pivot_row_of(step, pivot);
    if (threadIdx.x == 0) panel.record(team.matrix, step, pivot, pivot_row.at[c]);
    columns.divide(c, pivot_row.at[c]);
    columns.eliminate(c + 1, pivot_row, [&](int r) { return columns.rows[r].at[c]; });
  }
  columns.store(lu, first, [&](int r) { return columns.row_of(r); });
  team.publish(first + kOwned);
}
