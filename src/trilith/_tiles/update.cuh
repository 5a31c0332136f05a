// The long product of a left-looking tile graph: a tile less the products of two rows of packed tiles.
#include "_tiles/progress.cuh"
#include "_tiles/tiles.cuh"

// A step takes 8 KiB from each row.
constexpr int kStepSlabs = 8192 / sizeof(Slab);
constexpr int kStepsPerTile = kTileBlocks / kStepSlabs;

// Shared memory through which the steps' operands flow.
struct Ring {
  static constexpr int kStages = 3;
  struct Stage {
    Slab left[kStepSlabs], right[kStepSlabs];
  } stages[kStages];

  Stage& of(unsigned step) { return stages[step % kStages]; }
};

// A row of packed tiles that other thread blocks are writing. Its counter says how many are done.
struct TileRow {
  Slab* slabs;
  Watch done;
};

// Products gather in a partial sum, which is settled from time to time so that rounding errors
// do not grow with the row's length. It is settled more often at first: in a kernel matrix the first
// columns cancel nearly all of an entry, and later terms are best rounded against the small rest.
inline bool settles_after(int steps) { return steps % 16 == 0 || (steps & (steps - 1)) == 0; }

inline void settle(Strip& strip, Strip& partial) {
  UNROLLED for (int column = 0; column < kTileBlocks; ++column) strip.blocks[column] -= unbiased(partial.blocks[column]);
  partial = {};
}

// With kSymmetric both rows are the same, and only the lower triangle is computed.
template <bool kSymmetric> void add_step(Strip& partial, const Ring::Stage& stage, int warp) {
  UNROLLED for (int k = 0; k < kStepSlabs; ++k) {
    const Packed left = load_left(stage.left[k].blocks[warp]);
    const Slab& right = kSymmetric ? stage.left[k] : stage.right[k];
    UNROLLED for (int column = 0; column < kTileBlocks; ++column) {
      Block& sum = partial.blocks[column];
      if (!kSymmetric || column < warp) add_product(sum, left, load_right(right.blocks[column]));
      else if (column == warp) sum += square(left);
    }
  }
}

// strip -= left * right^T over the rows' first `tiles` tiles, each as soon as it is done.
// The order of the sums does not depend on when that is.
template <bool kSymmetric>
void subtract_rows(Strip& strip, TileRow& left, TileRow& right, int tiles, int warp, Ring& ring, int* mailbox) {
  Strip partial = {};
  const Slab *next_left = left.slabs, *next_right = right.slabs;
  for (int step = 0; step < tiles * kStepsPerTile;) {
    const int needed = step / kStepsPerTile + 1;
    await_both(left.done, needed, right.done, needed, mailbox);
    const int ready = min(tiles, min(left.done.seen, right.done.seen)) * kStepsPerTile;

    auto start_copy = [&](int ahead) {
      if (ahead < ready) {
        copy_slabs_async(ring.of(ahead).left, next_left, kStepSlabs);
        if (!kSymmetric) copy_slabs_async(ring.of(ahead).right, next_right, kStepSlabs);
        next_left += kStepSlabs, next_right += kStepSlabs;
      }
      close_copy_group();
    };
    UNROLLED for (int stage = 0; stage < Ring::kStages - 1; ++stage) start_copy(step + stage);
    while (step < ready) {
      wait_for_copy_groups<Ring::kStages - 2>();
      __syncthreads();
      start_copy(step + Ring::kStages - 1);
      add_step<kSymmetric>(partial, ring.of(step), warp);
      if (settles_after(++step)) settle(strip, partial);
    }
  }
  settle(strip, partial);
}
