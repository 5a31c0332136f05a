// Many vectors against a factor of any size, in one launch: Cholesky's graph of tiles, without its factor step.
//
// The first tasks pack the factor. Each of the others subtracts from a tile of b the products of the tiles of x to its
// left, and solves it against the factor's diagonal tile.
#include "_kernels/tile_graph.cuh"
#include "_kernels/view.cuh"

struct Sweep { FIELDS_OF(Sweep, l, b, x, mirror, mirrors_x, batch); };

constexpr int kNoMatrix = -1, kFactor = -1;

// It packs one of the factor's rows of tiles, or solves a tile of x against that row.
struct SolveTask {
  int matrix;
  int band;  // a tile's height of vectors, or kFactor
  int step;  // the factor's row of tiles, and so the column of x's tile

  bool exists() const { return matrix != kNoMatrix; }
  bool packs() const { return band == kFactor; }
  int first_slab() const { return step * kTileBlocks; }
};

struct SolveGraph {
  FIELDS_OF(SolveGraph, sweep, packed, solved, work_index, group, raster);

  bool starts_from_identity() const { return sweep.b.is_empty(); }
  int steps() const { return divide_up(sweep.l.rows, kTile); }
  int bands() const { return divide_up(sweep.x.rows, kTile); }

  Counter& solved_slabs(SolveTask task) const { return work_index[1 + task.matrix * (bands() + steps()) + task.band]; }
  Counter& packed_slabs(SolveTask task) const { return solved_slabs({task.matrix, bands() + task.step}); }

  Slab* factor_slabs(SolveTask task) const { return packed_tile(packed, steps(), task.matrix, task.step, 0); }
  Slot* diagonal_slots(SolveTask task) const {
    return packed_tile<Slot>(packed, steps(), task.matrix, task.step, task.step);
  }
  LeftSlabs* band_slabs(SolveTask task) const {
    return solved + (Index(task.matrix) * bands() + task.band) * steps() * kTileBlocks;
  }

  // Left of it, the band is zero.
  int first_nonzero_slab(SolveTask task) const { return starts_from_identity() ? task.band * kTileBlocks : 0; }

  // By a whole warp.
  SolveTask next_task() const {
    for (;;) {
      const SolveTask task = task_for(next_work_index(*work_index));
      if (!task.exists() || is_wanted(task)) return uniform_task(task);
    }
  }

 private:
  // All packing comes first. Then group by group, raster by raster, and in each of those band by band.
  SolveTask task_for(int work) const {
    const int batch = sweep.batch, all_bands = batch * bands(), place = work - batch * steps();
    if (place < 0) return {work / steps(), kFactor, work % steps()};
    if (place >= all_bands * steps()) return {kNoMatrix};
    const int first_band = place / steps() / int(group) * int(group), members = min(int(group), all_bands - first_band);
    const int in_group = place - first_band * steps();
    const int first_step = in_group / members / int(raster) * int(raster);
    const int width = min(int(raster), steps() - first_step);
    const int in_raster = in_group - first_step * members, band = first_band + in_raster / width;
    return {band / bands(), band % bands(), first_step + in_raster % width};
  }

  // An inverse wants only the tiles on one side of the diagonal.
  bool is_wanted(SolveTask task) const {
    const Index offset = Index(task.step - task.band) * kTile;
    return task.packs() || (sweep.x.lowest <= offset && offset <= sweep.x.highest);
  }
};

// How blocks of the factor and of x are packed into slabs.
//
// Nothing bounds either in advance. So in FP32 each 16 rows of the factor have a unit of their own, and so has each
// vector. It is kept from slab to slab for as long as the entries fit it, since a long product must stop at a new one.

// Each takes the unit of the slab before, and leaves that of this one. The factor starts with kFirstUnit. A vector
// starts with 0, so that scaling it by a power of two changes no rounding.
#if ROW_UNITS

// Within these exponents, a product of two units neither overflows nor vanishes.
constexpr int kLeastOfFactor = -35, kMostOfFactor = 55, kLeastOfSolved = -86, kMostOfSolved = 100;
constexpr int kHeadroom = 2;

inline Real unit_for(Real largest, int least, int most) {
  return power_of_two(min(max(exponent_of(largest) + kHeadroom, least), most) - kPlaneTop);
}

inline PackedRow pack_with(const Row& row, Real largest, Real& unit, Real new_unit) {
  PackedRow packed = pack(row, new_unit, largest >= kHuge);
  packed.form |= any_lane(new_unit != unit) * kHasNewUnit;
  unit = new_unit;
  return packed;
}

// The two halves of the warp bring neighbouring blocks, which share their unit.
inline PackedRow pack_factor(const Row& row, Real& unit) {
  const Real own_largest = largest_of(row);
  if (!any_lane(!fits_planes(row, own_largest, unit))) return pack_with(row, own_largest, unit, unit);
  Real largest = own_largest;
  UNROLLED for (int distance = 1; distance < kWarp; distance *= 2)
    largest = fmaxf(largest, from_lane(lane() ^ distance, largest));
  return pack_with(row, own_largest, unit, unit_for(largest, kLeastOfFactor, kMostOfFactor));
}

inline PackedRow pack_solved(const Row& row, Real& unit) {
  const Real largest = largest_of(row), fresh = unit_for(largest, kLeastOfSolved, kMostOfSolved);
  return pack_with(row, largest, unit, unit > 0 && fits_planes(row, largest, unit) ? unit : fresh);
}

#else

inline PackedRow pack_factor(const Row& row, Real&) { return {row}; }
inline PackedRow pack_solved(const Row& row, Real&) { return {row}; }

#endif

constexpr Real kFirstUnit = 0x1p-49;  // it may go with any other, and few entries fit it

// What a 1 stands for in a warp's two rows of a tile of x, and in the factor's row that follows a triangle.
struct TileUnits {
  static constexpr bool kLetSmallTermsWait = false, kMayBeTiny = true;

  const Real (*of_slabs)[kTile];
  int first_vector;
  Triangle& triangle;

  Real of_own(int block, int row, int k) const {
    return ROW_UNITS ? of_slabs[k][first_vector + block * kBlock + row] : 1;
  }
  Real of_above(int k) const { return ROW_UNITS ? triangle.next_unit(k) : 1; }
};

// Inf or NaN in a row of the factor, or a zero pivot. An inverse's vectors start with zeros that are no terms, but
// products cannot skip them. So faults are taken out of the factor, and put into those vectors that do reach them.
struct Faults {
  bool are_taken_out;
  int last = -1;  // the column of the row's last one

  Row without(Slot& slot, int slab) {
    Row row = slot.get_row();
    if (are_taken_out)
      UNROLLED for (int k = 0; k < kBlock; ++k)
        if (!is_finite(row.at[k])) row.at[k] = 0, last = slab * kBlock + k;
    return row;
  }

  void join_halves() { last = max(last, from_lane(lane() ^ kBlock, last)); }
};

inline void spread_faults(Row& row, Triangle& triangle, int vector) {
  UNROLLED for (int k = 0; k < kBlock; ++k)
    if (vector <= triangle.last_fault(k)) row.at[k] = not_a_number();
}

// By a lane for each row of a diagonal block, whose entries above the diagonal are zero.
inline void store_triangle(Triangle& triangle, Slot& block, int slab, Faults faults) {
  Real pivot = block.at(own_row(), own_row());
  block.at(own_row(), own_row()) = 0;  // an infinite pivot is no fault: it gives zeros
  const Row row = faults.without(block, slab);
  if (faults.are_taken_out && !(pivot < 0 || pivot > 0)) pivot = 1, faults.last = slab * kBlock + own_row();
  const Reciprocal reciprocal = Reciprocal::of(pivot);
  UNROLLED for (int k = 0; k < kBlock; ++k)
    if (k <= own_row()) triangle.columns[k].at[own_row()] = k == own_row() ? reciprocal.of_raised : row.at[k];
  triangle.raise(own_row()) = reciprocal.raise, triangle.last_fault(own_row()) = faults.last;
}

// row = row * triangle^-T. It rounds each entry once, where plain elimination would round it for every small term.
inline void substitute_by_sums(Row& row, Triangle& triangle) {
  Row sums = {};
  UNROLLED for (int k = 0; k < kBlock; ++k) {
    const Row column = triangle.columns[k];
    row.at[k] = Reciprocal{triangle.raise(k), column.at[k]}.times(row.at[k] - sums.at[k]);
    UNROLLED for (int later = k + 1; later < kBlock; ++later)
      sums.at[later] = fma(row.at[k], column.at[later], sums.at[later]);
  }
}

struct alignas(128) SharedStorage {
  Slot tile[kTileBlocks * kTileBlocks], staging[kTileBlocks][2];
  Pipeline<Stage> pipeline;
  Real units[ROW_UNITS ? kTileBlocks : 1][kTile];  // for each of the tile's slabs, and each vector
  unsigned char forms[kTileBlocks * kTileBlocks];
  TileScheduler<SolveTask> scheduler;

  void init() { pipeline.init(kTileBlocks), scheduler.init(); }
};

struct Consumer {
  const SolveGraph& graph;
  SharedStorage& shared;
  const SolveTask task;
  const int warp;
  const Sweep& sweep = graph.sweep;
  const PingPong pingpong{warp, kTileBlocks};

  void run(PipelineState& state) const { task.packs() ? pack_factor_row() : solve(state); }

  void pack_factor_row() const {
    const View l = sweep.l.view(task.matrix, task.step * kTile + warp * kBlock);
    Faults faults{graph.starts_from_identity()};
    Real unit = kFirstUnit;
#pragma unroll 1
    for (int tile = 0; tile < task.step; ++tile) {
      load_strip(l.from(0, tile * kTile), false);
#pragma unroll 1
      for (int column = half(); column < kTileBlocks; column += 2) {
        const int slab = tile * kTileBlocks + column;
        const PackedRow packed = pack_factor(faults.without(own_slots()[column], slab), unit);
        graph.factor_slabs(task)[slab].store(warp, packed, unit);
      }
    }
    load_strip(l.from(0, task.step * kTile), true);
    pack_diagonal_tile(faults, unit);
    bar_sync<kStartBarrier>(kTileBlocks + 1);
    for (int column = pingpong.team(); column < kTileBlocks; column += 2)
      arrive_as_warp(shared.scheduler.written[column]);
  }

  void solve(PipelineState& state) const {
    const View b = sweep.b.view(task.matrix, task.band * kTile + warp * kBlock);
    load_strip(b.from(0, task.step * kTile), graph.starts_from_identity() && task.band == task.step);
    // Without low * low a Gaussian process's solution has a third more error. Only the wide tile cannot afford it.
    const WarpRole role = {warp, false, kTileBlocks < 8};
    subtract_rows(own_slots(), kTileBlocks, state, task.first_slab() - graph.first_nonzero_slab(task), role);
    bar_sync<kStartBarrier>(kTileBlocks + 1);

    const int block_row = 2 * pingpong.pair() + half(), top = task.band * kTile + block_row * kBlock;
    LeftSlabs* slabs = graph.band_slabs(task) + task.first_slab();
    const int vector = block_row * kBlock + own_row();
    Real first_unit = 0;
#if ROW_UNITS
    if (task.first_slab() > graph.first_nonzero_slab(task))  // the long product has seen that slab
      first_unit = __int_as_float(load_relaxed(reinterpret_cast<const int*>(&slabs[-1].row_units[vector])));
#endif
    const auto solve = [&](int column, Row& row, Triangle& triangle) {
      if (graph.starts_from_identity()) spread_faults(row, triangle, top + own_row());
      substitute_by_sums(row, triangle);
      Real unit = ROW_UNITS && column > 0 ? shared.units[column - 1][vector] : first_unit;
      const PackedRow packed = pack_solved(row, unit);
      if (ROW_UNITS) shared.units[column][vector] = unit;
      return packed;
    };
    const auto keep = [&](int column, const Row& row, const PackedRow& packed) {
      slabs[column].slabs->store(block_row, packed, 1);
#if ROW_UNITS
      slabs[column].row_units[vector] = shared.units[column][vector];
#endif
      arrive_as_warp(shared.scheduler.written[column]);
      store(row, top, (task.first_slab() + column) * kBlock);
    };
    const auto units_for = [&](Triangle& triangle) {
      return TileUnits{shared.units, 2 * pingpong.pair() * kBlock, triangle};
    };
    solve_tile<true>(shared.tile, shared.forms, state, pingpong, units_for, solve, keep);
  }

  // Each half of a warp moves a block of its own.
  static int half() { return lane() / kBlock; }

  Slot* own_slots() const { return shared.tile + warp * kTileBlocks; }

  // What does not count is zero, or in a diagonal tile the identity's.
  void load_strip(const View& strip, bool is_diagonal_tile) const {
    __syncwarp();
#pragma unroll 1
    for (int column = half(); column < kTileBlocks; column += 2) {
      Slot& slot = own_slots()[column];
      const bool is_diagonal = is_diagonal_tile && column == warp;
      strip.from(0, column * kBlock).for_each<kBlock>([&](int i, int k, const Real* entry, bool counts) {
        if (counts) cp_async(&slot.at(i, k), entry);
        else slot.at(i, k) = is_diagonal && i == k;
      });
    }
    cp_async_wait_all(), __syncwarp();
  }

  // The warp's row of blocks, which ends in a triangle.
  void pack_diagonal_tile(Faults faults, Real unit) const {
    Slot* to = row_of(graph.diagonal_slots(task), warp);
#pragma unroll 1
    for (int first = 0; first < warp; first += 2) {
      const int column = min(first + half(), warp - 1);  // both halves take part in packing
      const PackedRow packed = pack_factor(faults.without(own_slots()[column], task.first_slab() + column), unit);
      if (first + half() > column) continue;
      store_packed(to[column], packed);
      Triangle& before = to[-1].as<Triangle>();
      if (own_row() == 0) before.next_forms()[column] = packed.form, before.next_unit(column) = unit;
    }
    faults.join_halves();
    if (half() == 0) store_triangle(to[warp].as<Triangle>(), own_slots()[warp], task.first_slab() + warp, faults);
  }

  void store(const Row& row, int top, int left) const {
    Slot& staging = shared.staging[warp][half()];
    staging.put_row(row), __syncwarp();
#pragma unroll 1
    for (int side = 0; side <= !sweep.mirror.is_empty(); ++side) {
      const View block = (side ? sweep.mirror : sweep.x).view(task.matrix, top).from(0, left);
      const bool is_zero = side && !sweep.mirrors_x;
      block.for_each<kBlock>([&](int i, int k, Real* entry, bool counts) {
        const Real value = is_zero ? 0 : staging.at(i, k);
        if (counts) store_streamed(entry, value);
      });
    }
  }
};

inline void produce(const SolveGraph& graph, SolveTask task, PipelineState& state) {
  if (task.packs()) return;
  const Counter &packed = graph.packed_slabs(task), &solved = graph.solved_slabs(task);
  const int first = graph.first_nonzero_slab(task);
  const LeftSlabs* left = graph.band_slabs(task) + first;
  const Slab* right = graph.factor_slabs(task) + first;
  await_both(packed, packed, kTileBlocks);
  produce_slabs<1>(state, solved, solved, first, task.first_slab(), [&](Stage& stage, int slab) {
    state.copy(&stage.step.left, left + slab, 1);
    state.copy(stage.step.right, right + slab, 1);
  });
  produce_diagonal_tile(state, graph.diagonal_slots(task), packed, 0);
}

// A row of the factor counts as one tile's slabs.
inline void signal_progress(const SolveGraph& graph, SharedStorage& shared, SolveTask task, int phase) {
  Counter& finished = task.packs() ? graph.packed_slabs(task) : graph.solved_slabs(task);
  if (lane() == 0) shared.scheduler.signal_slabs(phase, finished, task.packs() ? 0 : task.first_slab(), [] {});
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
solve_tile_graph(const __grid_constant__ SolveGraph graph) {
  run_tile_graph<SharedStorage, Consumer, kTileBlocks - 3, produce, signal_progress>(graph);
}
