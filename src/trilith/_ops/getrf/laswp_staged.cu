// Row interchanges where much of each column moves. They are joined into one permutation, and whole columns pass
// through shared memory, so that memory is read and written in order.
#include "_kernels/tile.cuh"
#include "_ops/getrf/swaps.cuh"

using Origin = unsigned short;
constexpr Origin kNowhere = 0xffff;

struct StagedSwaps {
  FIELDS_OF(StagedSwaps, swaps, tile_offset, tile_columns);
};

// Each warp joins 32 swaps into moves, and they make those in turn.
inline void find_origins(const RowSwaps& swaps, Origin* origins) {
  const int warp = warp_in_block(), count = swaps.count;
  for (int row = threadIdx.x; row < swaps.x.rows; row += blockDim.x) origins[row] = row;
  for (int done = 0; done < count; done += blockDim.x) {
    const int start = done + warp * kWarp, run = min(kWarp, count - start);
    const bool is_used = lane() < run;
    const int other = is_used ? swaps.other_row_of(start + lane()) : -1;
    Moves moves(swaps.row_of(start + lane()), other);
#pragma unroll 8
    for (int i = run - 1; i >= 0; --i) moves.undo(swaps.row_of(start + i), from_lane(i, other));
    // Lanes that name one row agree on it, but only one may write.
    const bool is_first = __ffs(__match_any_sync(kAllLanes, other)) == lane() + 1;

    for (int turn = 0; turn < divide_up(min(int(blockDim.x), count - done), kWarp); ++turn) {
      __syncthreads();
      if (turn != warp) continue;
      Origin moved[2];
      UNROLLED for (int i = 0; i < 2; ++i) moved[i] = is_used && moves.from[i] >= 0 ? origins[moves.from[i]] : kNowhere;
      __syncwarp();
      if (is_used) origins[moves.to[0]] = moved[0];
      __syncwarp();
      if (other >= 0 && is_first) origins[other] = moved[1];
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) laswp_staged(const __grid_constant__ StagedSwaps arguments) {
  const RowSwaps& swaps = arguments.swaps;
  Origin* origins = &shared_memory<Origin>();
  const View source = swaps.part_of(swaps.source), x = swaps.part_of(swaps.x);
  const Tile tile(at_offset<Real>(*origins, arguments.tile_offset), x.rows);
  pdl_wait();
  pdl_launch_dependents();

  for (int left = 0; left < x.columns; left += arguments.tile_columns) {
    const auto staged = [&](View whole) {
      whole.data = whole.address(0, left), whole.columns = min(int(arguments.tile_columns), x.columns - left);
      return whole;
    };
    tile.start_load(staged(source));
    if (left == 0) find_origins(swaps, origins);
    cp_async_wait_all(), __syncthreads();
    Tile::store(staged(x), [&](int row, int column) {
      return origins[row] == kNowhere ? not_a_number() : tile.at(origins[row], column);
    });
    __syncthreads();
  }
}
