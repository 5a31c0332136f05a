// A panel, one slab after another. At each step every warp offers its best row, and all take the best offer. Between
// slabs come the slab's rows of U, and an update of the columns to its right.
#include "_kernels/deal.cuh"
#include "_ops/getrf/overflow.cuh"
#include "_ops/getrf/panel.cuh"

constexpr int kQuarter = kSlab / 4;
constexpr bool kHasKeys = kWarps == 4;  // so few are compared sooner than a warp's reductions would end

// Whether the tile has the whole panel, whose rows are then written where the swaps put them. Otherwise it has one
// slab; the panel is column-major and is factored in place; and its own swaps are still to be made.
constexpr bool kIsResident = IS_RESIDENT;

constexpr unsigned kSpent = ~0u - 1;  // the position of a row that has been a pivot's, or does not exist

using Square = Line[kSlab];

struct alignas(16) Choice {
  Candidate::Bits magnitude;
  unsigned position;
  int row;
};

struct Offer {
  Choice choice;
  Line line;  // from the step's column on
};

// The larger the better. The offer's number rides in the lowest byte.
struct alignas(2 * sizeof(Real)) Key {
  unsigned rest;
  Candidate::Bits magnitude;

  static Key of(Candidate::Bits magnitude, unsigned position, int number) {
    return {~position << 8 | number, magnitude};
  }

  bool operator>(const Key& other) const {
    if constexpr (kIs<float>) return (1ull * magnitude << 32 | rest) > (1ull * other.magnitude << 32 | other.rest);
    return (magnitude > other.magnitude) | (magnitude == other.magnitude & rest > other.rest);
  }
};

struct LuInRegisters {
  FIELDS_OF(LuInRegisters, panel, groups, upper_offset, tile_offset, origins_offset);
};

using Group = BlockGroup<Offer>;

struct SharedStorage {
  Run<Key, 4> keys[2];  // two sets in turn, which saves a barrier a step
  Offer offers[2][kWarps];
  Group::Inbox inbox;
};

inline int best_of(const Run<Key, 4> keys) {
  const auto better = [](Key one, Key other) { return one > other ? one : other; };
  return better(better(keys.at[0], keys.at[1]), better(keys.at[2], keys.at[3])).rest & 0xff;
}

// A number rides in the position's lowest byte.
inline const Offer& best_of(const Offer* offers, int count) {
  const auto candidate = [&](int i) {
    const Choice choice = offers[min(i, count - 1)].choice;
    return Candidate{choice.magnitude, choice.position << 8 | min(i, count - 1)};
  };
  Candidate best = candidate(lane());
  if constexpr (kLink == kGrid)
    for (int i = kWarp + lane(); i < count; i += kWarp) best.consider(candidate(i));
  return offers[best.best_in_warp().position & 0xff];
}

class Factorisation : Deal {
 public:
  Factorisation(const LuInRegisters& arguments, SharedStorage& shared, Group& group, Index matrix)
      : Deal(group.rank), panel(arguments.panel), shared(shared), group(group), matrix(matrix),
        lu(panel.lu.view(matrix)),
        tile(at_offset<Real>(shared, arguments.tile_offset), kIsResident ? lu.rows : block_rows()),
        upper(at_offset<Square>(shared, arguments.upper_offset)),
        origins(at_offset<int>(shared, arguments.origins_offset)) {
    UNROLLED for (int r = 0; r < kDepth; ++r) positions[r] = row_of(r) < lu.rows ? row_of(r) : kSpent;
  }

  void run() {
    if constexpr (kIsResident) tile.start_load(panel.a.view(matrix)), cp_async_wait_all(), __syncthreads();
    load(0);
#pragma unroll 1
    for (first = 0; first < steps; first += kSlab) {
      factor_slab();
      if (first + kSlab < lu.columns) solve_for_upper(), update();
    }
    if (threadIdx.x == 0 && group.rank == 0) panel.report(matrix, 0, zero);
    if constexpr (kIsResident) store_in_order();
  }

 private:
  const LuPanel& panel;
  SharedStorage& shared;
  Group& group;
  const Index matrix;
  const View lu;
  const Tile tile;
  Square* const upper;  // the slab's pivots' rows, in it and in each slab to its right
  int* const origins;   // the row that ends at each position
  const int steps = panel.steps();
  const unsigned last_to_search = panel.is_pivoted ? kSpent - 1 : 0;
  int first, zero = -1;  // the slab's first column, and the first step with a zero pivot
  unsigned positions[kDepth];
  Line rows[kDepth];
  Candidate of_warp;

  bool is_open(int r) const { return positions[r] != kSpent; }
  int slab_steps() const { return min(kSlab, steps - first); }

  Real& in_slab(int row, int k) const { return tile.at(row, kIsResident ? first + k : k); }
  Real& in_upper(int i, unsigned column) const { return upper[column / kSlab][i].at[column % kSlab]; }
  Real& entry(int row, int column) const {
    return kIsResident ? tile.at(row, column) : lu.data[row + column * lu.column_stride];
  }

  // `visit(r, k, whether the column exists, entry)` for the thread's rows in a slab. The tile has whole slabs, and
  // otherwise the last column stands for those that are missing.
  template <class Visit> void for_each_own(int column, Visit visit) {
    // The shuffle hides the stride, or the compiler would keep each column's address in registers.
    const auto stride = [&] {
      if constexpr (kIsResident) return uniform(tile.pitch);
      else return from_lane(0, lu.column_stride);
    }();
    const int count = kIsResident ? kSlab : lu.columns - column;
    Real* own = &entry(row_of(0), column);
    UNROLLED for (int k = 0; k < kSlab; ++k) {
      UNROLLED for (int r = 0; r < kDepth; ++r) visit(r, k, k < count, own[r * kWarp]);
      if (k + 1 < count) own += stride;
    }
  }

  void load(int column) {
    for_each_own(column, [&](int r, int k, bool, Real& own) { rows[r].at[k] = is_open(r) ? own : 0; });
  }

  void factor_slab() {
    bool were_open[kDepth];
    UNROLLED for (int r = 0; r < kDepth; ++r) were_open[r] = is_open(r);
    Choice kept{};  // of the step that has this lane's number
    search(first);
    take_steps<kSlab>(kept), take_steps<3 * kQuarter>(kept), take_steps<2 * kQuarter>(kept), take_steps<kQuarter>(kept);
    record(kept);
    __syncthreads();
    if constexpr (!kIsResident) {
      UNROLLED for (int r = 0; r < kDepth; ++r)
        UNROLLED for (int k = 0; k < kSlab; ++k) rows[r].at[k] = in_slab(row_in_block(r), k);
      for_each_own(first, [&](int r, int k, bool exists, Real& own) {
        if (exists && were_open[r]) own = rows[r].at[k];
      });
    }
  }

  template <int kLive> void take_steps(Choice& kept) {
    const int end = min(kSlab - kLive + kQuarter, slab_steps());
#pragma unroll 1
    for (int k = kSlab - kLive; k < end; ++k) {
      const unsigned step = first + k;
      const Offer& best = best_offer<kLive>(step);
      const Vector<kLive> above = reinterpret_cast<const Vector<kLive>&>(best.line);
      const Choice pivot = best.choice;
      const Real of_lane = best.line.at[lane() % kSlab];
      Real multipliers[kDepth];
      UNROLLED for (int r = 0; r < kDepth; ++r) multipliers[r] = rows[r].at[0];
      divide(multipliers, above.at[0]);
      const auto eliminate = [&](int r, int c) {
        rows[r].at[c - 1] = fma(-multipliers[r], above.at[c], rows[r].at[c]);
      };
      UNROLLED for (int r = 0; r < kDepth; ++r) {
        positions[r] = positions[r] == pivot.position ? kSpent : positions[r] == step ? pivot.position : positions[r];
        eliminate(r, 1);
      }
      search(step + 1);  // all that follows fills its waits
      UNROLLED for (int r = 0; r < kDepth; ++r) {
        if (is_open(r)) in_slab(row_in_block(r), k) = multipliers[r];
        UNROLLED for (int c = 2; c < kLive; ++c) eliminate(r, c);
      }
      if (lane() == k) kept = pivot;
      const unsigned row = pivot.row - top;
      if (k + own_top < kSlab && (kLink == kAlone || row < block_rows())) in_slab(row, k + own_top) = of_lane;
    }
  }

  void search(unsigned step) {
    Candidate own[kDepth];
    UNROLLED for (int r = 0; r < kDepth; ++r)
      if (positions[r] <= max(step, last_to_search)) own[r] = Candidate::of(rows[r].at[0], positions[r]);
    of_warp = Candidate::best_in_warp(own);
  }

  template <int kLive> const Offer& best_offer(unsigned step) {
    Offer *offers = shared.offers[step % 2], &own = offers[warp];
    if (lane() == 0) {
      if (kHasKeys) shared.keys[step % 2].at[warp] = Key::of(of_warp.magnitude, of_warp.position, warp);
      own.choice.magnitude = of_warp.magnitude, own.choice.position = of_warp.position;
    }
    UNROLLED for (int r = 0; r < kDepth; ++r)
      if (positions[r] == of_warp.position) {
        own.choice.row = row_of(r);
        reinterpret_cast<Vector<kLive>&>(own.line) = reinterpret_cast<const Vector<kLive>&>(rows[r]);
      }
    __syncthreads();
    const Offer& of_block =
        kWarps == 1 ? own : kHasKeys ? offers[best_of(shared.keys[step % 2])] : best_of(offers, warps);
    if constexpr (kLink == kAlone) return of_block;
    return best_of(group.all_gather<sizeof(Choice) + kLive * sizeof(Real)>(of_block), group.size);
  }

  void record(const Choice& kept) {
    const bool is_used = lane() < slab_steps();
    const int first_zero = __ffs(__ballot_sync(kAllLanes, is_used && kept.magnitude == 0));
    if (zero < 0 && first_zero) zero = first + first_zero - 1;
    if (warp > 0 || !is_used) return;
    origins[first + lane()] = kept.row;
    if (group.rank == 0) panel.pivot_at(matrix, first + lane()) = panel.first + kept.position + 1;
  }

  // Every thread block solves for itself, a column to a thread, and stores a share.
  void solve_for_upper() {
    const int width = lu.columns - first, count = kIsResident ? slab_steps() : kSlab;
    const auto for_each_pivot_row = [&](int c, auto visit) {
      Real* column = &entry(0, first + c);
      int above[kSlab];
      UNROLLED for (int i = 0; i < kSlab; ++i) above[i] = aligned_as<Run<int, 4>>(origins + first)[i / 4].at[i % 4];
      UNROLLED for (int i = 0; i < kSlab; ++i)
        if (i < count) visit(i, column[above[i]]);
    };
    if constexpr (!kIsResident) group.sync();
#pragma unroll 1
    for (int c = threadIdx.x; c < width; c += blockDim.x) {
      Line column{};
      for_each_pivot_row(c, [&](int i, Real& entry) { column.at[i] = entry; });
      UNROLLED for (int i = 0; i < kSlab; ++i) in_upper(i, c) = column.at[i];
    }
    __syncthreads();
#pragma unroll 1
    for (int c = kSlab + threadIdx.x; c < width; c += blockDim.x) {
      Line column;
      UNROLLED for (int i = 0; i < kSlab; ++i) column.at[i] = in_upper(i, c);
      UNROLLED for (int i = 1; i < kSlab; ++i) {
        const Line left = upper[0][i];
        UNROLLED for (int j = 0; j < i; ++j) column.at[i] = fma(-left.at[j], column.at[j], column.at[i]);
      }
      UNROLLED for (int i = 1; i < kSlab; ++i) in_upper(i, c) = column.at[i];
    }
    group.sync();
#pragma unroll 1
    for (int c = kSlab + group.rank + threadIdx.x * group.size; c < width; c += blockDim.x * group.size) {
      Line column;
      UNROLLED for (int i = 0; i < kSlab; ++i) column.at[i] = in_upper(i, c);
      for_each_pivot_row(c, [&](int i, Real& entry) { entry = column.at[i]; });
    }
  }

  // From the right, so that the next slab stays in registers.
  void update() {
    if (first + kSlab >= steps) return;
#pragma unroll 1
    for (int column = (lu.columns - 1) / kSlab * kSlab;; column -= kSlab) {
      load(column);
#pragma unroll 4
      for (int k = 0; k < kSlab; ++k) {
        const Line above = upper[(column - first) / kSlab][k];
        UNROLLED for (int r = 0; r < kDepth; ++r) {
          const Real multiplier = is_open(r) ? in_slab(row_in_block(r), k) : 0;
          UNROLLED for (int c = 0; c < kSlab; ++c) rows[r].at[c] = fma(-multiplier, above.at[c], rows[r].at[c]);
        }
      }
      if (column == first + kSlab) return;
      for_each_own(column, [&](int r, int k, bool exists, Real& own) {
        if (exists && is_open(r)) own = rows[r].at[k];
      });
    }
  }

  void store_in_order() {
    UNROLLED for (int r = 0; r < kDepth; ++r)
      if (is_open(r)) origins[positions[r]] = row_of(r);
#pragma unroll 1
    for (int step = threadIdx.x; step < steps; step += blockDim.x)
      mark_overflow(tile.at(origins[step], step), tile.at(origins[steps - 1], steps - 1), panel.a.view(matrix), step);
    __syncthreads();
    Tile::store(lu, [&](int row, int column) { return tile.at(origins[row], column); });
  }
};

extern "C" __global__ void __launch_bounds__(kWarps * kWarp, kWarpsOnAnSm / kWarps)
lu_in_registers(const __grid_constant__ LuInRegisters arguments) {
  SharedStorage& shared = shared_memory<SharedStorage>();
  if (threadIdx.x < 2) shared.keys[threadIdx.x] = {};
  __syncthreads();
  Group group(arguments.groups, shared.inbox);
  const auto factor = [&](Index matrix) { Factorisation(arguments, shared, group, matrix).run(); };
  for_each_matrix(group, arguments.panel.batch, factor);
}
