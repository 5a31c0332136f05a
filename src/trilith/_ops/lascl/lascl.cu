// One pass over column-major matrices notes each one's largest exponent, and a second scales those that need it.
#include "_kernels/view.cuh"
#include "_ops/lascl/scale.cuh"

struct Scaling {
  FIELDS_OF(Scaling, a, notes, tile_rows, tile_columns, tiles_down, tiles, has_noted);

  template <class Visit> void for_each_in_tile(Index matrix, int tile, Visit visit) const {
    const View part = a.view(matrix, tile % int(tiles_down) * tile_rows).from(0, tile / int(tiles_down) * tile_columns);
    const unsigned rows = min(part.rows, int(tile_rows)), entries = rows * min(part.columns, int(tile_columns));
#pragma unroll 8
    for (unsigned i = threadIdx.x; i < entries; i += blockDim.x) visit(*part.address(i % rows, i / rows));
  }
};

extern "C" __global__ void lascl(const __grid_constant__ Scaling scaling) {
  const unsigned matrix = blockIdx.x / unsigned(scaling.tiles), tile = blockIdx.x % unsigned(scaling.tiles);
  pdl_launch_dependents();
  pdl_wait();
  if (!scaling.has_noted) {
    int largest = kLeastExponent;
    scaling.for_each_in_tile(matrix, tile, [&](Real entry) { largest = max(largest, scaling_exponent(entry)); });
    largest = largest_in_warp(largest);
    if (lane() == 0) atomicMax(scaling.notes + matrix, largest - kLeastExponent);
  } else if (const Scale scale = Scale::noted(scaling.notes, matrix); scale.shift()) {
    scaling.for_each_in_tile(matrix, tile, [&](Real& entry) {
      entry = scale.is_finite() ? scaled_by(entry, -scale.shift()) : 0;
    });
  }
}
