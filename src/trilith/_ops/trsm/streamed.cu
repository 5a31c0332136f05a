// A few vectors against a factor of any size, which is read once, in one launch.
//
// A warp takes a strip of 32 rows at a time. Its squares stream in ahead of the entries that they are to be multiplied
// by, which come from the strips above. A thread block keeps those of its own strips in shared memory. If it does not
// take all of a matrix's, it gets its share from an atomic index, top first, and the entries above from the workspace.
#include "_ops/trsm/strips.cuh"

// A lane has a quad of rows, and a warp is four teams of eight lanes that each have all 32. The teams divide the
// vectors among them.
constexpr int kQuad = 4, kQuads = kWarp / kQuad, kTeams = 4, kOwnVectors = kVectors / kTeams;

// Their bits alternate, since a 16-byte load from shared memory takes half the time if lanes 1 or 2 apart share it.
inline int own_team() { return (lane() & 1) | (lane() >> 1 & 2); }
inline int own_quad() { return (lane() >> 1 & 1) | (lane() >> 2 & 6); }
inline int lane_of(int team, int quad) { return (team & 1) | (quad & 1) << 1 | (team & 2) << 1 | (quad & 6) << 2; }

using Quad = Vector<kQuad>;
using Patch = Run<Quad, kQuad>;       // 4x4 entries of the factor, by rows
using Tile = Run<Quad, kOwnVectors>;  // a quad of each of a lane's vectors

template <class Visit> void for_each_in_tile(Visit visit) {
  UNROLLED for (int v = 0; v < kOwnVectors; ++v)
    UNROLLED for (int i = 0; i < kQuad; ++i) visit(v, i);
}

// A strip's entries of each vector: first those of b, and in the end those of x.
struct Entries {
  Quad vectors[kVectors][kQuads + 1];  // padded against bank conflicts
  Mbarrier finished;

  Real& at(int vector, int index) { return reinterpret_cast<Real*>(vectors[vector])[index]; }
  Quad& own(int v, int quad) { return vectors[v * kTeams + own_team()][quad]; }

  Tile get(int quad) {
    Tile tile;
    UNROLLED for (int v = 0; v < kOwnVectors; ++v) tile.at[v] = own(v, quad);
    return tile;
  }

  // Calls `visit(entry, its address among the view's vectors)`. Neighbouring lanes get neighbouring addresses.
  template <class Visit> void for_each_of(const View& view, Visit visit) {
    constexpr int kAcross = kWarp / kVectors, kDown = sizeof vectors[0] / sizeof(Real);
    const bool is_along = view.is_row_major();
    const int vector = is_along ? 0 : lane() % kVectors, index = is_along ? lane() : lane() / kVectors;
    if (vector >= view.rows || index >= view.columns) return;
    const int turns = min(is_along ? view.rows : divide_up(view.columns - index, kAcross), kVectors);
    Real *entry = &at(vector, index), *address = view.address(vector, index);
#pragma unroll 4
    for (int turn = 0; turn < turns; ++turn) {
      visit(*entry, address);
      entry += is_along ? kDown : kAcross, address += is_along ? view.row_stride : kAcross * view.column_stride;
    }
  }

  void send(Handoff& handoff) {
    Vector<kVectors> row;
    UNROLLED for (int v = 0; v < kVectors; ++v) row.at[v] = at(v, lane());
    handoff.store(row);
  }

  // Waits until it is full. The first poll can be taken early, so that other work hides its latency.
  void receive(const Handoff& handoff, Handoff::Polled seen) {
    while (!seen.is_full()) seen = handoff.poll();
    __syncwarp();
    UNROLLED for (int v = 0; v < kVectors; ++v) at(v, lane()) = seen.entry(v);
    __syncwarp();
  }
};
static_assert(sizeof(Entries) == ENTRIES_BYTES);

// 32x32 entries of the factor. Where a line runs backwards, so does each of its quads.
struct Square {
  struct {
    Quad lines[kQuad][kQuads];
    Word padding;
  } quads[kQuads];

  static constexpr int start_of(int line) { return line * kWarp + line / kQuad * kWordEntries; }
};
static_assert(sizeof(Square) == SQUARE_BYTES);

// A square whose layout is known when compiling, so that undoing it only renames registers.
template <bool kIsByRows, bool kIsReversed> struct Patches {
  const Square& square;

  // In this lane's rows.
  Patch operator[](int quad) const {
    Patch patch;
    UNROLLED for (int line = 0; line < kQuad; ++line) {
      const Quad entries = square.quads[kIsByRows ? own_quad() : quad].lines[line][kIsByRows ? quad : own_quad()];
      UNROLLED for (int k = 0; k < kQuad; ++k)
        patch.at[kIsByRows ? line : k].at[kIsByRows ? k : line] = entries.at[kIsReversed ? kQuad - 1 - k : k];
    }
    return patch;
  }
};

inline unsigned bits_below(int place) { return (1ull << min(max(place, 0), kWarp)) - 1; }

class Factor : FactorLines {
 public:
  using FactorLines::FactorLines;

  void start_copying(Square& square, int strip, int column) const {
    const View from = FactorLines::square(strip, column);
    if (has_lines_of_words()) start_copying<kWordEntries>(square, from);
    else start_copying<1>(square, from);
  }

  // Calls `use(the square's Patches)`.
  template <class Use> void with_patches(const Square& square, Use use) const {
    if (is_by_rows) is_reversed ? use(Patches<true, true>{square}) : use(Patches<true, false>{square});
    else is_reversed ? use(Patches<false, true>{square}) : use(Patches<false, false>{square});
  }

 private:
  // Each lane copies so many entries at a time, if any of them counts.
  template <int kCount> void start_copying(Square& square, const View& from) const {
    constexpr int kLanesInLine = kWarp / kCount;
    const int line = lane() / kLanesInLine, first = lane() % kLanesInLine * kCount, last = first + kCount - 1;
    const View across = from.transposed();
    const int begin = across.columns_in(first).first, end = across.columns_in(last).end;
    const unsigned counted = bits_below(end - line) & ~bits_below(begin - line);
    const Real* source = from.address(line, is_reversed ? last : first);
    Real* const top = reinterpret_cast<Real*>(&square) + line * kWarp + (is_reversed ? last ^ (kQuad - 1) : first);
    const auto copy = [&](unsigned wanted) {
      UNROLLED for (int down = 0; down < kWarp; down += kCount, source += kCount * from.row_stride)
        if (wanted >> down & 1) cp_async(top + Square::start_of(down), reinterpret_cast<const Vector<kCount>*>(source));
    };
    if (min(from.rows, from.columns) >= kWarp && from.lowest < 2 - kWarp && kWarp - 2 < from.highest) copy(~0u);
    else copy(counted);
  }
};

struct StreamedSolve { FIELDS_OF(StreamedSolve, sweep, share, stages, work_index, handoffs); };

// A thread block's strips of one group of vectors. Its warps take them in turn.
struct Share {
  int first, end;
  Entries* entries;

  int first_of_warp() const { return first + warp_in_block(); }
  static int after(int strip) { return strip + blockDim.x / kWarp; }
  Entries& entries_of(int strip) const { return entries[strip - first]; }
};

// The squares of a warp's strips, each from the left to the diagonal. A strip's entries of b come with its first.
class SquareStream {
 public:
  SquareStream(const Factor& factor, const View& b, const Share& share, Square* ring, int stages)
      : factor(factor), b(b), share(share), ring(ring), stages(stages), strip(share.first_of_warp()) {}

  // It takes the place of the one before.
  const Square& next() {
    __syncwarp();
#pragma unroll 1
    for (; under_way < stages; ++under_way) start_copying();
    await_oldest_of(stages);
    --under_way;
    return ring[stage];
  }

 private:
  const Factor& factor;
  const View& b;
  const Share& share;
  Square* const ring;
  const int stages;
  int strip, column = 0, stage = 0, under_way = 0;

  void start_copying() {
    if (strip < share.end) {
      factor.start_copying(ring[stage], strip, column);
      const auto copy = [](Real& to, const Real* from) { cp_async(&to, from); };
      if (column == 0) share.entries_of(strip).for_each_of(b.from(0, strip * kWarp), copy);
      if (column++ == strip) strip = share.after(strip), column = 0;
    }
    cp_async_commit_group();
    stage = stage + 1 < stages ? stage + 1 : 0;
  }
};

inline void add_product(Tile& sums, const Patch& patch, const Tile& solved) {
  UNROLLED for (int k = 0; k < kQuad; ++k)
    for_each_in_tile([&](int v, int i) {
      sums.at[v].at[i] = fma(patch.at[i].at[k], solved.at[v].at[k], sums.at[v].at[i]);
    });
}

template <class Patches> Tile product(Patches patches, Entries& solved) {
  Tile sums = {};
  UNROLLED for (int quad = 0; quad < kQuads; ++quad) add_product(sums, patches[quad], solved.get(quad));
  return sums;
}

// Stores the tile of the lanes that own a quad, and gives it to the rest of their teams. Shuffles are quicker for one
// vector, and 16-byte loads for more. A branch would lengthen the chain by a quarter, so junk goes to the padding.
inline Tile broadcast(Tile x, int quad, Entries& solved) {
  if constexpr (kOwnVectors == 1) {
    UNROLLED for (Real& entry : x.at[0].at) entry = from_lane(lane_of(own_team(), quad), entry);
    solved.own(0, quad) = x.at[0];
    return x;
  } else {
    UNROLLED for (int v = 0; v < kOwnVectors; ++v) solved.own(v, own_quad() == quad ? quad : kQuads) = x.at[v];
    __syncwarp();
    return solved.get(quad);
  }
}

using Reciprocals = Reciprocal[kQuad];

// Solves the diagonal square a quad at a time, into `solved`. Lanes that have had their turn go on with junk.
template <class Patches>
void substitute(Patches patches, const Reciprocals& reciprocals, const Tile& rest, int rows, Entries& solved) {
  constexpr bool kIsUnrolled = kOwnVectors == 1;  // wider steps would crowd the instruction cache
  const int quads = kIsUnrolled ? kQuads : divide_up(min(rows, kWarp), kQuad);
  const Patch triangle = patches[own_quad()];
  Tile sums = {};
#pragma unroll(kIsUnrolled ? kQuads : 1)
  for (int quad = 0; quad < quads; ++quad) {
    const Patch patch = patches[quad];
    Tile x;
    for_each_in_tile([&](int v, int i) {
      Real left = rest.at[v].at[i] - sums.at[v].at[i];
      UNROLLED for (int k = 0; k < i; ++k) left = fma(-triangle.at[i].at[k], x.at[v].at[k], left);
      x.at[v].at[i] = reciprocals[i].times(left);
    });
    x = broadcast(x, quad, solved);
    if (quad + 1 == quads) break;
    add_product(sums, patch, x);
  }
  __syncwarp();
}

// `pivot` is that of the row in this lane's quad that has its team's number.
inline void solve_strip(const Factor& factor, SquareStream& squares, const Share& share, const Handoff* handoffs,
                        int strip, int n, Real pivot) {
  Entries& entries = share.entries_of(strip);
  Reciprocals reciprocals;
  double rest[kOwnVectors][kQuad];  // so that its error does not grow with the row's length
#pragma unroll 1
  for (int column = 0;; ++column) {
    const bool is_far = column < share.first;
    Handoff::Polled early = {};
    if (is_far && kVectors < 16) early = handoffs[column].poll();  // 16 would spill
    const Square& square = squares.next();
    if (column == 0) {
      const Tile b = entries.get(own_quad());
      for_each_in_tile([&](int v, int i) { rest[v][i] = b.at[v].at[i]; });
      const Reciprocal own = Reciprocal::of(pivot);
      UNROLLED for (int i = 0; i < kQuad; ++i) {
        const int owner = lane_of(i, own_quad());
        reciprocals[i] = {from_lane(owner, own.raise), from_lane(owner, own.of_raised)};
      }
    }
    if (column == strip) {
      Tile rounded;
      for_each_in_tile([&](int v, int i) { rounded.at[v].at[i] = rest[v][i]; });
      return factor.with_patches(square, [&](auto patches) {
        substitute(patches, reciprocals, rounded, n - strip * kWarp, entries);
      });
    }
    Entries& above = is_far ? entries : share.entries_of(column);  // a strip's own are free until its diagonal
    if (is_far) above.receive(handoffs[column], early);
    else above.finished.wait(0);
    Tile sums;
    factor.with_patches(square, [&](auto patches) { sums = product(patches, above); });
    for_each_in_tile([&](int v, int i) { rest[v][i] -= sums.at[v].at[i]; });
  }
}

// Shared memory holds a word for the work's index, each warp's squares, and each strip's entries.
extern "C" __global__ void __launch_bounds__(SM_THREADS, 1)
solve_streamed(const __grid_constant__ StreamedSolve solve) {
  const Sweep& sweep = solve.sweep;
  const int n = sweep.l.rows, strips = divide_up(n, kWarp), stages = solve.stages, each = solve.share;
  const unsigned groups = divide_up(sweep.x.rows, kVectors), all_groups = sweep.batch * groups;
  int& shared_work = shared_memory<int>();
  Square* const rings = reinterpret_cast<Square*>(&shared_memory<Word>() + 1);
  Entries* const entries = reinterpret_cast<Entries*>(rings + blockDim.x / kWarp * stages);
#pragma unroll 1
  for (int strip = warp_in_block(); strip < each; strip = Share::after(strip))
    if (lane() == 0) entries[strip].finished.init(1);
  pdl_launch_dependents();
  pdl_wait();
  if (threadIdx.x == 0) shared_work = each < strips ? atomicAdd(solve.work_index, 1) : blockIdx.x;
  __syncthreads();

  const unsigned work = uniform(shared_work), group = work % all_groups;
  const int matrix = group / groups, first_vector = group % groups * kVectors, first_strip = work / all_groups * each;
  const Share share = {first_strip, min(first_strip + each, strips), entries};
  const View l = sweep.l.view(matrix), b = sweep.b.view(matrix, first_vector), x = sweep.x.view(matrix, first_vector);
  const Factor factor(l);
  Handoff* const handoffs = solve.handoffs + Index(group) * strips;
  SquareStream squares(factor, b, share, rings + warp_in_block() * stages, stages);

  const auto pivot_in = [&](int strip) { return l.diagonal_or_one(strip * kWarp + own_quad() * kQuad + own_team()); };
  Real next_pivot = pivot_in(share.first_of_warp());
#pragma unroll 1
  for (int strip = share.first_of_warp(); strip < share.end; strip = share.after(strip)) {
    const Real pivot = next_pivot;
    if (share.after(strip) < share.end) next_pivot = pivot_in(share.after(strip));
    solve_strip(factor, squares, share, handoffs, strip, n, pivot);
    Entries& solved = share.entries_of(strip);
    if (lane() == 0) solved.finished.arrive();
    if (share.end < strips) solved.send(handoffs[strip]);
    solved.for_each_of(x.from(0, strip * kWarp), [](Real entry, Real* to) { *to = entry; });
  }
}
