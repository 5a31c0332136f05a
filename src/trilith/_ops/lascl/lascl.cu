// Passes over column-major matrices. One notes each matrix's largest exponent, and the next scales those that need it.
// A third kind fills a result with NaN where its note, which is then an info, is not zero.
#include "_kernels/view.cuh"
#include "_ops/lascl/scale.cuh"

enum Kind { kNote, kScale, kSpoil };

struct Scaling {
  FIELDS_OF(Scaling, a, notes, tile_rows, tile_columns, tiles_down, tiles, kind);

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
  if (scaling.kind == kNote) {
    int largest = kLeastExponent;
    scaling.for_each_in_tile(matrix, tile, [&](Real entry) { largest = max(largest, scaling_exponent(entry)); });
    largest = largest_in_warp(largest);
    if (lane() == 0) atomicMax(scaling.notes + matrix, largest - kLeastExponent);
  } else if (scaling.kind == kSpoil) {
    if (scaling.notes[matrix]) scaling.for_each_in_tile(matrix, tile, [](Real& entry) { entry = not_a_number(); });
  } else if (const Scale scale = Scale::noted(scaling.notes, matrix); scale.shift()) {
    scaling.for_each_in_tile(matrix, tile, [&](Real& entry) {
      entry = scale.is_finite() ? scaled_by(entry, -scale.shift()) : 0;
    });
  }
}
