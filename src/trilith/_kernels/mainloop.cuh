// The mainloop of a left-looking tile graph: a tile less the long product of two rows of finished tiles.
//
// Those lie in the workspace as slabs. A slab is 16 columns of a tile, or one k-slice, and a row of tiles left of the
// diagonal is one contiguous run of slabs. Each step takes the quickest path that its two slabs' forms allow.
#include "_kernels/panel.cuh"
#include "_kernels/pipeline.cuh"
#if TILE_BLOCKS == 8  // only Hopper has the wide tile
#include "_kernels/ptx_sm90.cuh"
#define WIDE_ONLY(statement) statement
#else
#define WIDE_ONLY(statement)
#endif

constexpr int kTileBlocks = TILE_BLOCKS;
constexpr int kTile = kTileBlocks * kBlock;

struct alignas(HAS_FORMS ? 128 : 16) Slab {
#if FAST
  Planes<1> blocks[kTileBlocks];  // where 11 bits will do, only the high plane is kept
#else
  Slot blocks[kTileBlocks];
#endif

  // Each half of a warp brings the rows of one block.
  void store(int block, const PackedRow& row, Real unit) {
    store_packed(blocks[block], row);
#if HAS_FORMS
    if (own_row() == 0) forms.at[block] = row.form, units[block] = unit;
#endif
  }

#if HAS_FORMS
  Run<unsigned char, kTileBlocks> forms;
  alignas(16) Real units[kTileBlocks];

  // Those of its blocks, a byte each, folded into one word.
  unsigned all_forms() const {
    const auto words = reinterpret_cast<const Run<unsigned, kTileBlocks / 4>&>(forms);
    return words.at[0] | words.at[kTileBlocks / 4 - 1];
  }

  auto floats(int block) const {
    return floats_in(blocks[block], forms.at[block], [this, block](int) { return units[block]; });
  }
#endif
};

constexpr int kStepSlabs = FAST ? 2 : 1;

// The slabs whose space a tile takes, which must also hold a diagonal tile.
constexpr int kTileSlabs = kStepSlabs * kTileBlocks;
static_assert(kStepSlabs * sizeof(Slab) <= SLAB_BYTES);

// One step of a long product's left operand. With ROW_UNITS each row has a unit of its own, in place of its block's.
struct LeftSlabs {
  Slab slabs[kStepSlabs];
#if ROW_UNITS
  Real row_units[kTile];

  Real row_unit(int block, int row) const { return row_units[block * kBlock + row]; }
  auto floats(int block) const {
    return floats_in(slabs->blocks[block], slabs->forms.at[block],
                     [this, block](int row) { return row_unit(block, row); });
  }
#elif HAS_FORMS
  auto floats(int block) const { return slabs->floats(block); }
#endif
};

// What a 1 stands for in a warp's strip of a sum of products.
struct Units {
  Real rows[2];
  Real blocks[kTileBlocks];

  explicit Units(Real unit) : rows{unit, unit} {
    UNROLLED for (Real& block : blocks) block = 1;
  }

  // For products of packed blocks, from these on to the first with a new unit.
  Units(const LeftSlabs& left, const Slab& right, int warp) : Units(kScaledUnit * kScaledUnit) {
#if ROW_UNITS
    UNROLLED for (int r = 0; r < 2; ++r) rows[r] = left.row_unit(warp, fragment_row(r));
    UNROLLED for (int block = 0; block < kTileBlocks; ++block) blocks[block] = right.units[block];
#endif
  }
};

// A step along two rows of slabs, or a part of a diagonal tile.
union Stage {
  struct {
    LeftSlabs left;
    Slab right[kStepSlabs];
  } step;
  Slot diagonal[kTileBlocks];
};

using PipelineState = Pipeline<Stage>::State;

enum class Path { kQuickest, kTf32, kPlain };

// Which tile a long product is for, and who asks.
struct WarpRole {
  int warp;
  bool is_diagonal;  // then a stage has only the left row
  bool keeps_low_by_low;

  const Slab* right_of(const Stage& stage) const { return is_diagonal ? stage.step.left.slabs : stage.step.right; }

  // These two wait for the state's stage. All warps get the same answer.
  Path path_of(const PipelineState& state) const {
    if (!has_form(state, kIsFloats)) return Path::kQuickest;
    return has_form(state, kIsHuge) ? Path::kPlain : Path::kTf32;
  }

  bool continues_quickest(const PipelineState& state) const { return !has_form(state, kIsFloats | kHasNewUnit); }

 private:
  bool has_form(const PipelineState& state, unsigned form) const {
    state.consumer_wait();
#if HAS_FORMS
    const Stage& stage = state.stage();
    return any_lane((stage.step.left.slabs->all_forms() | right_of(stage)->all_forms()) & form * 0x01010101);
#else
    return false;
#endif
  }
};

// Some steps' sum for one warp's 16 rows of a tile, in units that its maker knows.
struct PartialSum {
  Fragment blocks[kTileBlocks];
  int steps;
};

#if TILE_BLOCKS == 8 && IS_SPLIT
// The product of two rows of slabs, a stage at a time, by Hopper's warpgroups.
class Mainloop {
 public:
  Mainloop(const Pipeline<Stage>& pipeline, WarpRole role)
      : first_left(operand_from(pipeline.stages[0].step.left.slabs->blocks[role.warp / 4 * 4])),
        first_right(operand_from(role.right_of(pipeline.stages[0])->blocks[0])),
        role(role) {
    if (role.warp >= 4) pass_turn();
  }

  void finish() const {
    if (role.warp < 4) await_turn();
  }

  // Up to `most` steps, for as long as they go the quickest path, as the first does, and have its units.
#if FAST
  // The sum stays in the tensor core, so a step can start before the last has ended.
  PartialSum sum(PipelineState& state, int most) const {
    Terms sums = {};
    fence_operand(sums);
    PipelineState busy = state;
#pragma unroll 1
    for (int step = 0; step < most; ++step, state.advance()) {
      const unsigned offset = state.index * sizeof(Stage);
      const WgmmaOperand left = first_left + offset, right = first_right + offset;
      state.consumer_wait();
      wgmma_fence();
      UNROLLED for (int k = 0; k < kStepSlabs; ++k)
        wgmma(sums, left + k * sizeof(Slab), right + k * sizeof(Slab), true);
      wgmma_commit_group(), wgmma_wait_group<1>();
      if (step > 0) busy.consumer_release_unfenced(), busy.advance();
    }
    wgmma_wait_group<0>(), fence_operand(sums), busy.consumer_release_unfenced();
    return as_fragments(sums, most);
  }
#else
  PartialSum sum(PipelineState& state, int most) const {
    return role.keeps_low_by_low ? sum_planes<true>(state, most) : sum_planes<false>(state, most);
  }

  // The tensor core truncates each time it adds, so the large terms leave it after every step. The small ones can
  // stay. A warpgroup adds while the other one multiplies.
  template <bool kKeepsLowByLow> PartialSum sum_planes(PipelineState& state, int most) const {
    constexpr int kToLow = sizeof(Planes<2>::words[0][kHigh]);
    Terms sums = {}, small = {}, large;
    fence_operand(small);
    WgmmaOperand left = first_left + state.index * sizeof(Stage), right = first_right + state.index * sizeof(Stage);
    int steps = 0;
#pragma unroll 1
    for (bool goes_on = true; goes_on;) {
      const PipelineState busy = state;
      Plane own_low;
      if (kKeepsLowByLow)
        own_low = shrunk(planes_in(busy.stage().step.left.slabs->blocks[role.warp]).load<kLeft>(kLow));
      await_turn(), wgmma_fence();
      wgmma(large, left, right, false), wgmma_commit_group();
      wgmma(small, left, right + kToLow, true);
      wgmma(small, left + kToLow, right, true);
      if (kKeepsLowByLow) wgmma(small, own_low.pairs, right + kToLow, true);
      wgmma_commit_group(), pass_turn();

      state.advance();
      left = state.index ? left + sizeof(Stage) : first_left;
      right = state.index ? right + sizeof(Stage) : first_right;
      goes_on = ++steps < most && role.continues_quickest(state);

      wgmma_wait_group<1>(), fence_operand(large);
      UNROLLED for (int i = 0; i < kTile / 2; ++i) sums[i] += large[i];
      fence_operand(sums), wgmma_wait_group<0>(), fence_operand(small), busy.consumer_release_unfenced();
    }
    UNROLLED for (int i = 0; i < kTile / 2; ++i) sums[i] = fma(small[i], kLowUnit, sums[i]);
    return as_fragments(sums, steps);
  }

  // Each warp splits one block of the right operand, and leaves its two parts where that block and its own were, which
  // no other warp reads. Returns its own.
  Fragment split_in_place(Stage& stage) const {
    const Fragment own = stage.step.left.floats(role.warp).fragment();
    const Tf32 other = Tf32::right(role.right_of(stage)->floats(role.warp).fragment());
    __syncwarp();
    store_quarters(stage.step.right->blocks[role.warp], other.high);
    store_quarters(stage.step.left.slabs->blocks[role.warp], other.low);
    fence_proxy_async_shared();
    return own;
  }

  // The same for steps in TF32, in units of kTf32Unit. A step is split while the one before is multiplied.
  PartialSum sum_in_tf32(PipelineState& state, int most) const {
    return role.keeps_low_by_low ? sum_tf32<true>(state, most) : sum_tf32<false>(state, most);
  }

  template <bool kKeepsLowByLow> PartialSum sum_tf32(PipelineState& state, int most) const {
    constexpr int kToSecondHalf = sizeof(Slot) / 4;
    Terms sums = {}, terms;
    Fragment next = split_in_place(state.stage());
    int steps = 0;
#pragma unroll 1
    for (bool goes_on = true; goes_on;) {
      const PipelineState busy = state;
      const WgmmaOperand high = operand_from(busy.stage().step.right->blocks[0]);
      const WgmmaOperand low = operand_from(busy.stage().step.left.slabs->blocks[0]);
      const Tf32 own = Tf32::left(next);  // no sooner, as the tensor core reads these registers until it is awaited
      bar_sync<kSplitBarrier>(kTileBlocks), wgmma_fence();
      UNROLLED for (int half = 0; half < 2; ++half) {
        wgmma(terms, own.high[half], low + half * kToSecondHalf, half > 0);
        wgmma(terms, own.low[half], high + half * kToSecondHalf, true);
        if (kKeepsLowByLow) wgmma(terms, own.low[half], low + half * kToSecondHalf, true);
      }
      UNROLLED for (int half = 0; half < 2; ++half) wgmma(terms, own.high[half], high + half * kToSecondHalf, true);
      wgmma_commit_group();

      state.advance();
      goes_on = ++steps < most && role.path_of(state) == Path::kTf32;
      if (goes_on) next = split_in_place(state.stage());
      wgmma_wait_group<0>(), fence_operand(terms), fence_operand(next.at), busy.consumer_release_unfenced();
      UNROLLED for (int i = 0; i < kTile / 2; ++i) sums[i] += terms[i];
    }
    return as_fragments(sums, steps);
  }
#endif

 private:
  using Terms = float[kTile / 2];
  const WgmmaOperand first_left, first_right;
  const WarpRole role;

  // A ping-pong. Left to themselves the two warpgroups fall into step, and the tensor core rests while both add.
  void await_turn() const { bar_sync_either<kWarpgroupBarrier>(role.warp >= 4, kTileBlocks); }
  void pass_turn() const { bar_arrive_either<kWarpgroupBarrier>(role.warp < 4, kTileBlocks); }

  template <class Storage> static WgmmaOperand operand_from(const Storage& first) {
    return WgmmaOperand::groups_of(&first, sizeof first / 2);
  }

  static void store_quarters(Slot& slot, const float (&fragment)[2][2][2]) {
    auto& quarters = slot.as<float[2][2][2][kWarp]>();
    for_each_entry([&](int r, int c) { quarters[r][c / 2][c % 2][lane()] = fragment[c / 2][r][c % 2]; });
  }

  static PartialSum as_fragments(const Terms& terms, int steps) {
    PartialSum sum = {{}, steps};
    UNROLLED for (int i = 0; i < kTileBlocks; ++i)
      for_each_entry([&](int r, int c) { sum.blocks[i].at[r][c] = terms[8 * i + c / 2 * 4 + 2 * r + c % 2]; });
    return sum;
  }
};
#else
// The product of two rows of slabs, a stage at a time, by each warp for itself.
class Mainloop {
 public:
  Mainloop(const Pipeline<Stage>&, WarpRole role) : role(role) {}

  void finish() const {}

  // Up to `most` steps, for as long as they go the quickest path, as the first does, and have its units.
  PartialSum sum(PipelineState& state, int most) const {
    PartialSum sum = {};
    do {
      add_step(sum, state.stage().step.left, role.right_of(state.stage()));
      state.consumer_release(), state.advance();
    } while (++sum.steps < most && role.continues_quickest(state));
    return sum;
  }

#if HAS_FORMS
  // The same for steps in TF32, in units of kTf32Unit.
  PartialSum sum_in_tf32(PipelineState& state, int most) const {
    PartialSum sum = {};
    do {
      const Tf32 own = Tf32::left(state.stage().step.left.floats(role.warp).fragment());
      UNROLLED for (int column = 0; column < kTileBlocks; ++column) {
        const Tf32 other = Tf32::right(role.right_of(state.stage())->floats(column).fragment());
        sum.blocks[column] += product(own, other, role.keeps_low_by_low);
      }
      state.consumer_release(), state.advance();
    } while (++sum.steps < most && role.path_of(state) == Path::kTf32);
    return sum;
  }
#endif

 private:
  const WarpRole role;

  void add_step(PartialSum& sums, const LeftSlabs& left, const Slab* right) const {
#if FAST
    UNROLLED for (int k = 0; k < kStepSlabs; ++k) {
      const Plane own = left.slabs[k].blocks[role.warp].load<kLeft>(kHigh);
      UNROLLED for (int column = 0; column < kTileBlocks; ++column)
        multiply_add(sums.blocks[column], own.pairs, right[k].blocks[column].load<kRight>(kHigh).pairs);
    }
#else
    const PackedFragment own = load_packed<kLeft>(left.slabs->blocks[role.warp]);
    UNROLLED for (int column = 0; column < kTileBlocks; ++column) {
      const PackedFragment other = load_packed<kRight>(right->blocks[column]);
#if !IS_SPLIT
      multiply_add(sums.blocks[column], own.at, other.at);
#else
      Fragment terms = large_terms(own, other), small = {};
      add_small_terms(small, own, other, role.keeps_low_by_low);
      add_times(terms, small, kLowUnit);
      sums.blocks[column] += terms;
#endif
    }
#endif
  }
};
#endif

constexpr int kSettledTogether = kWordEntries;  // blocks, whose loads then overlap

// Products gather in a partial sum, which is settled from time to time so that rounding errors
// do not grow with the row's length. It is settled more often at first: in a kernel matrix the first
// columns cancel nearly all of an entry, and later terms are best rounded against the small rest.
inline int steps_to_settle_after(int steps_done) {
  return kIs<float> ? min(max(3 * steps_done, 2), 64) : min(max(steps_done, 1), 16);
}

// A warp's first `blocks` slots -= sum. Returns the sum's steps.
inline int settle(Slot* slots, int blocks, const PartialSum& sum, const Units& units) {
  UNROLLED for (int first = 0; first < kTileBlocks; first += kSettledTogether) {
    if (first >= blocks) break;
    Fragment rest[kSettledTogether] = {};
    UNROLLED for (int i = 0; i < kSettledTogether; ++i) if (first + i < blocks) rest[i] = slots[first + i].get();
    UNROLLED for (int i = 0; i < kSettledTogether; ++i) {
      const auto factor_of = [&](int r) { return -units.rows[r] * units.blocks[first + i]; };
      add_times_each(rest[i], unbiased(sum.blocks[first + i]), factor_of);
      slots[first + i].put(rest[i], first + i < blocks);
    }
  }
  return sum.steps;
}

#if HAS_FORMS
inline void subtract_plainly(Slot* slots, int blocks, WarpRole role, PipelineState& state) {
  const Stage& stage = state.stage();
#pragma unroll 1
  for (int column = 0; column < blocks; ++column) {
    Fragment rest = slots[column].get();
    add_times(rest, plain_product(stage.step.left.floats(role.warp), role.right_of(stage)->floats(column)), -1);
    slots[column].put(rest);
  }
  state.consumer_release(), state.advance();
}
#endif

// A warp's first `blocks` slots -= left * right^T, for the next `steps` stages.
inline void subtract_rows(Slot* slots, int blocks, PipelineState& state, int steps, WarpRole role) {
  if (steps == 0) return;
  const Mainloop rows(state.pipeline, role);
  for (int done = 0; done < steps;) {
    const int most = FAST ? steps : min(steps - done, steps_to_settle_after(done));
    const Path path = role.path_of(state);
    if (path == Path::kQuickest) {
      const Units units(state.stage().step.left, *state.stage().step.right, role.warp);
      if (ROW_UNITS) fence_proxy_async_shared();
      done += settle(slots, blocks, rows.sum(state, most), units);
    }
#if HAS_FORMS
    else if (path == Path::kTf32) done += settle(slots, blocks, rows.sum_in_tf32(state, most), Units(kTf32Unit));
    else subtract_plainly(slots, blocks, role, state), ++done;
#endif
  }
  rows.finish();
}
