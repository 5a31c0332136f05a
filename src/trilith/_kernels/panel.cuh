// The 16-wide panel: its factor and solve, a row to each lane, in the element type's own arithmetic.
//
// They substitute and never invert, so they are backward stable however ill-conditioned the block.
#include "_kernels/split.cuh"

// All named barriers of the kernels that are built on this. A Hopper SM has 64 for all its thread blocks, so a panel
// keeps to the first eight, and eight small matrices fit.
enum NamedBarrier {
  kTurnBarrier = 1,    // and the next, one for each team: its turn has come
  kTeamBarrier = 3,    // and the next, one for each team: it has finished its last turn
  kThirdBarrier = 5,   // and the next two: a third of the triangle is recorded
  kTaskBarrier = 8,    // the producer has posted a task for the consumers
  kStartBarrier,       // they have all started it, and the signalling warp is free for it
  kTileBarrier,        // they have all left the mainloop
  kWakeBarrier,        // until then the signalling warp sleeps, as to poll would slow them
  kSplitBarrier = 13,  // a step's TF32 parts are in shared memory
  kWarpgroupBarrier,   // and the next, the last there is: a warpgroup's turn at the tensor core
};

// One of two neighbouring barriers, chosen as the kernel runs. A number in a register is quicker than a branch, but
// reserves 16 of a Hopper SM's 64 barriers, which the eight thread blocks that fit with few registers cannot afford.
template <int kFirst> void bar_arrive_either(bool second, int warps) {
  if (FEW_REGISTERS) second ? bar_arrive<kFirst + 1>(warps) : bar_arrive<kFirst>(warps);
  else bar_arrive<kFirst>(warps, second);
}

template <int kFirst> void bar_sync_either(bool second, int warps) {
  if (FEW_REGISTERS) second ? bar_sync<kFirst + 1>(warps) : bar_sync<kFirst>(warps);
  else bar_sync<kFirst>(warps, second);
}

// A triangle is passed on a third at a time.
template <int kNumber> struct Third {
  static constexpr int kValue = kNumber, kFirst = 6 * kNumber, kEnd = kNumber == 2 ? kBlock : kFirst + 6;
};

template <class Visit> void for_each_third(Visit visit) { visit(Third<0>()), visit(Third<1>()), visit(Third<2>()); }

// The factor of a diagonal block, by columns, with reciprocals on its diagonal.
struct Triangle {
  Row columns[kBlock];

  // The space above the diagonal is undefined, but for notes that travel with the triangle: on each of its rows, and
  // on each block of the next row of its tile.
  Real& raise(int row) { return columns[8 + row / 8].at[row % 8]; }
  Real& last_fault(int row) { return columns[10 + row / 8].at[row % 8]; }
  Real& next_unit(int block) { return columns[12].at[block]; }
  unsigned char* next_forms() { return reinterpret_cast<unsigned char*>(&columns[13]); }
};

// Takes the row's finished entry k out of its entries from `first` on.
inline void eliminate(Row& row, int k, int first, const Row column) {
  UNROLLED for (int later = first; later < kBlock; ++later)
    row.at[later] = fma(-row.at[k], column.at[later], row.at[later]);
}

// row = row * triangle^-T. `await` is called before each third of the triangle is read.
template <class Await> void substitute(Row& row, const Triangle& triangle, Await await) {
  for_each_third([&](auto third) {
    await(third);
    UNROLLED for (int k = third.kFirst; k < third.kEnd; ++k) {
      const Row column = triangle.columns[k];
      row.at[k] *= column.at[k];
      eliminate(row, k, k + 1, column);
    }
  });
}

// The chain of pivots is what all else waits for. So every lane works out each pivot for itself, from two entries
// that were sent a step ahead, and only what is not needed within two steps goes through shared memory.
struct PivotChain {
  Real diagonal;  // a copy of the lane's entry on the diagonal
  Real pivot, below_pivot, next_diagonal;

  explicit PivotChain(Slot& block)
      : diagonal(block.at(own_row(), own_row())), pivot(block.at(0, 0)), below_pivot(block.at(1, 0)),
        next_diagonal(block.at(1, 1)) {}

  // Finishes column k and takes it out of the next two. Returns 1 / sqrt(its pivot).
  Real advance(Row& row, int k) {
    const Real reciprocal = reciprocal_root(pivot), entry = row.at[k] *= reciprocal;
    diagonal = fma(-entry, entry, diagonal);
    if (k + 1 < kBlock) {
      const Real below = below_pivot * reciprocal;
      pivot = fma(-below, below, next_diagonal);
      row.at[k + 1] = fma(-entry, below, row.at[k + 1]);
    }
    if (k + 2 < kBlock) {
      below_pivot = from_lane(k + 2, row.at[k + 1]), next_diagonal = from_lane(k + 2, diagonal);
      row.at[k + 2] = fma(-entry, from_lane(k + 2, entry), row.at[k + 2]);
    }
    return reciprocal;
  }
};

// Factors the block whose rows the first 16 lanes have, leaves its triangle in its place, and solves the other lanes'
// rows against that. A row's pivot is returned, and from there on the row is undefined. `signal` is called as each
// third is recorded.
template <class Signal> Real factor(Row& row, Slot& block, Signal signal) {
  PivotChain chain(block);
  Triangle& triangle = block.as<Triangle>();
  Real own_pivot = 0;
  __syncwarp();
  for_each_third([&](auto third) {
    UNROLLED for (int k = third.kFirst; k < third.kEnd; ++k) {
      own_pivot = lane() == k ? chain.pivot : own_pivot;
      const Real reciprocal = chain.advance(row, k);
      if (lane() < kBlock) triangle.columns[k].at[lane()] = lane() == k ? reciprocal : row.at[k];
      __syncwarp();
      if (k + 1 == third.kEnd) signal(third);
      eliminate(row, k, k + 3, triangle.columns[k]);
    }
  });
  return own_pivot;
}

// How the warps of a thread block go through a tile in shared memory, a column of blocks at a time.
//
// It is a ping-pong of two teams, in which each warp has a pair of blocks. While one team eliminates a column and packs
// it where it was, the other takes all earlier columns out of the next. So only one product is left to wait for.

// A warp's place among an even number.
struct PingPong {
  int warp, warps;

  int team() const { return 2 * warp >= warps; }
  // The second team counts from the end, so that the two busiest warps do not share a scheduler.
  int pair() const { return team() ? warps - 1 - warp : warp; }

  bool has_turn(int column) const { return column % 2 == team(); }
  void await_turn() const { bar_sync_either<kTurnBarrier>(team(), warps); }

  void end_turn(int column, int columns) const {
    if (column + 1 < columns) bar_arrive_either<kTurnBarrier>(!team(), warps);
  }
};

// A row of blocks, of which those that are packed have a form.
struct BlockRow {
  Slot* slots;
  const unsigned char* forms;
};

// What a 1 stands for in the packed blocks of a scaled matrix.
struct ScaledUnits {
  static constexpr bool kLetSmallTermsWait = !FEW_REGISTERS, kMayBeTiny = false;

  Real of_own(int, int, int) const { return kScaledUnit; }
  Real of_above(int) const { return kScaledUnit; }
};

// A warp's two blocks of a column after the first, and what brings them up to date. `rows` are its two rows, which may
// be the same. `above` is the diagonal tile's row for this column.
template <class Units, bool kKeepsLowByLow> struct ColumnUpdate {
  PingPong pingpong;
  BlockRow rows[2], above;
  int column;
  Units units;

  // The blocks are multiplied as planes while their forms are still being loaded. `has_floats` says whether that was
  // wrong in an earlier column, as it then is likely to be again.
  void run(bool& has_floats) const {
    const bool awaits_turn = has_floats;  // the path on planes awaits it itself
    if (!has_floats) {
      Fragment blocks[2] = {rows[0].slots[column].get(), rows[1].slots[column].get()}, small[2] = {};
#pragma unroll 1
      for (int k = 0; k < column - 1; ++k) subtract_planes(blocks, small, k, false);
      pingpong.await_turn();
      has_floats = has_form(min(lane(), column - 1), kIsFloats);
      subtract_planes(blocks, small, column - 1, true);
      if (!has_floats) return put(blocks);
    }
    run_on_floats(awaits_turn);
  }

  // Whether any lane finds it among the three blocks of its column k.
  bool has_form(int k, unsigned form) const {
    if (!HAS_FORMS) return false;
    return any_lane((rows[0].forms[k] | rows[1].forms[k] | above.forms[k]) & form);
  }

  // Where the units never change, the small terms can wait in `small` for the last product.
  void subtract_planes(Fragment (&blocks)[2], Fragment (&small)[2], int k, bool is_last) const {
    const PackedFragment right = load_packed<kRight>(above.slots[k]);
    const PackedFragment lefts[2] = {load_packed<kLeft>(rows[0].slots[k]), load_packed<kLeft>(rows[1].slots[k])};
    const Fragment large[2] = {large_terms(lefts[0], right), large_terms(lefts[1], right)};
    UNROLLED for (int i = 0; i < 2; ++i) add_small_terms(small[i], lefts[i], right, kKeepsLowByLow);
    UNROLLED for (int i = 0; i < 2; ++i) {
      const auto factor_of = [&](int r) { return -units.of_own(i, fragment_row(r), k) * units.of_above(k); };
      const bool takes_small = IS_SPLIT && (is_last || !Units::kLetSmallTermsWait);
      Fragment terms = unbiased(large[i]);
      if (takes_small && Units::kMayBeTiny) add_times(terms, small[i], kLowUnit);  // the factor times that may vanish
      add_times_each(blocks[i], terms, factor_of);
      if (takes_small && !Units::kMayBeTiny)
        add_times_each(blocks[i], small[i], [&](int r) { return factor_of(r) * kLowUnit; });
      if (takes_small) small[i] = {};
    }
  }

#if IS_SPLIT
  auto floats_above(int k) const {
    return floats_in(above.slots[k], above.forms[k], [this, k](int) { return units.of_above(k); });
  }

  auto own_floats(int i, int k) const {
    const BlockRow own = i ? rows[1] : rows[0];
    return floats_in(own.slots[k], own.forms[k], [this, i, k](int row) { return units.of_own(i, row, k); });
  }

#endif

  void run_on_floats(bool awaits_turn) const {
#if IS_SPLIT
#pragma unroll 1
    for (int first = 0, end = column - 1; first < column; first = end++) {
      if (awaits_turn && end == column) pingpong.await_turn();
      if (first == end) continue;
      if (FEW_REGISTERS || has_form(min(first + lane(), end - 1), kIsHuge)) subtract_in_place(first, end);
      else subtract_in_tf32(first, end);
    }
#endif
  }

#if IS_SPLIT
  void subtract_in_tf32(int first, int end) const {
    Fragment blocks[2] = {rows[0].slots[column].get(), rows[1].slots[column].get()};
#pragma unroll 1
    for (int k = first; k < end; ++k) {
      const auto first_left = own_floats(0, k), second_left = own_floats(1, k);
      const auto right = floats_above(k);
      const PackedFragment packed[3] = {first_left.words(), second_left.words(), right.words()};  // loads overlap
      const Fragment fragments[2] = {first_left.fragment(packed[0]), second_left.fragment(packed[1])};
      const Tf32 split = Tf32::right(right.fragment(packed[2]));
      UNROLLED for (int i = 0; i < 2; ++i)
        add_times(blocks[i], unbiased(product(Tf32::left(fragments[i]), split, kKeepsLowByLow)), -kTf32Unit);
    }
    put(blocks);
  }

  // With few registers, to do otherwise would spill them on the usual path too.
  void subtract_in_place(int first, int end) const {
#pragma unroll 1
    for (int k = first; k < end; ++k) {
      const auto right = floats_above(k);
      if (FEW_REGISTERS && !has_form(k, kIsHuge))
        subtract_from_each(kTf32Unit, [&](int i) {
          return unbiased(product(Tf32::left(own_floats(i, k).fragment()), Tf32::right(right.fragment()), true));
        });
      else subtract_from_each(1, [&](int i) { return plain_product(own_floats(i, k), right); });
    }
  }
#endif

  template <class TermsOf> void subtract_from_each(Real unit, TermsOf terms_of) const {
#pragma unroll 1
    for (int i = 0; i < (rows[0].slots == rows[1].slots ? 1 : 2); ++i) {
      const Fragment terms = terms_of(i);
      Slot& slot = (i ? rows[1].slots : rows[0].slots)[column];
      Fragment block = slot.get();
      add_times(block, terms, -unit), slot.put(block);
    }
    __syncwarp();
  }

  void put(const Fragment (&blocks)[2]) const {
    rows[1].slots[column].put(blocks[1]), rows[0].slots[column].put(blocks[0]);
    __syncwarp();
  }
};
