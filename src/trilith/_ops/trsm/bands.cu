// Many vectors against a factor that fits in shared memory. A thread block takes a matrix, and a warp a band of 32 of
// its vectors.
//
// It solves with a lower triangle L, with its transpose, or with one after the other. L is loaded once, as it lies in
// memory. Each step solves 16 entries of every vector, while later ones arrive and earlier ones leave.
#include "_kernels/view.cuh"

constexpr bool kInverts = INVERTS;
constexpr int kQuad = 4, kQuads = kBlock / kQuad, kStepsAhead = 2;

using Quad = Vector<kQuad>;
using Patch = Run<Quad, kQuad>;
using Cell = Run<Word, kWordEntries>;  // a square that whole words can move, whichever way they lie in it

struct BandSolve { FIELDS_OF(BandSolve, l, b, x, sweeps, ends_backward, parts); };

// Which lines consist of whole, aligned words.
enum Words { kNowhere, kInRows, kInColumns };

inline Words words_of(const Views& views) {
  const auto has_words = [&](Index stride, Index other_stride, Index length) {
    const unsigned offsets = Index(views.data) | (views.batch_stride | other_stride | length) * sizeof(Real);
    return stride == 1 && offsets % sizeof(Word) == 0;
  };
  if (has_words(views.column_stride, views.row_stride, views.columns)) return kInRows;
  return has_words(views.row_stride, views.column_stride, views.rows) ? kInColumns : kNowhere;
}

// In products a lane has a quad of entries of a quad of vectors. Their bits alternate, since a 16-byte load from shared
// memory takes half the time if lanes 1 or 2 apart share it.
inline int own_entries() { return (lane() & 1) | (lane() >> 1 & 2); }
inline int own_vectors() { return (lane() >> 1 & 1) | (lane() >> 2 & 6); }

template <int kSide, class Visit> void for_each_in_square(Visit visit) {
  UNROLLED for (int i = 0; i < kSide; ++i)
    UNROLLED for (int j = 0; j < kSide; ++j) visit(i, j);
}

// Transposes each square of that side within a larger one.
template <int kSide, class Line, int kLines> Run<Line, kLines> turned(const Run<Line, kLines>& given) {
  Run<Line, kLines> result;
  for_each_in_square<kLines>([&](int i, int j) {
    result.at[i].at[j] = given.at[i - i % kSide + j % kSide].at[j - j % kSide + i % kSide];
  });
  return result;
}

// 16x16 entries of L, by rows or by columns. Zeros lie past n.
struct Square {
  struct {
    Quad lines[kQuad][kQuads];
    Word padding;
  } quads[kQuads];

  // The layout is known when compiling, so that undoing it only renames registers.
  template <bool kLinesAreRows> Patch patch(int row, int column) const {
    Patch lines;
    UNROLLED for (int i = 0; i < kQuad; ++i)
      lines.at[i] = quads[kLinesAreRows ? row : column].lines[i][kLinesAreRows ? column : row];
    return kLinesAreRows ? lines : turned<kQuad>(lines);
  }

  // By a warp, from the rows of a view, so many entries at a time.
  template <int kCount> void start_copying(const View& from) {
    constexpr int kLanesInLine = kBlock / kCount, kLinesAtOnce = kWarp / kLanesInLine;
    const int line = lane() / kLanesInLine, place = lane() % kLanesInLine * kCount;
    const int lines_left = place < from.columns ? from.rows - line : 0;
    const Real* source = from.address(line, place);
    Real* const top = reinterpret_cast<Real*>(quads[line / kQuad].lines[line % kQuad]) + place;
    UNROLLED for (int down = 0; down < kBlock; down += kLinesAtOnce, source += kLinesAtOnce * from.row_stride)
      cp_async_or_zero(top + down * kBlock + down / kQuad * kWordEntries,
                       reinterpret_cast<const Vector<kCount>*>(source), down < lines_left);
  }
};
static_assert(sizeof(Square) == SQUARE_BYTES);

// A step's entries of a warp's vectors, which lie side by side. They are swizzled against bank conflicts.
// Views of them have the vectors as their rows.
struct Slab {
  Quad quads[kBlock][kWarp / kQuad];

  Real& at(int entry, int vector) { return reinterpret_cast<Real*>(quads[entry])[vector ^ entry / kQuad * 8]; }

  Patch own_patch(int quad) const {
    Patch patch;
    UNROLLED for (int i = 0; i < kQuad; ++i) patch.at[i] = quads[quad * kQuad + i][own_vectors() ^ quad * 2];
    return patch;
  }

  void set_own_patch(int quad, const Patch& patch) {
    UNROLLED for (int i = 0; i < kQuad; ++i) quads[quad * kQuad + i][own_vectors() ^ quad * 2] = patch.at[i];
  }

  // Where the view's words are in its rows, each cell arrives transposed.
  void start_copying(const View& from, Words words) {
    if (words == kNowhere)
      return for_each_entry(from, [](Real& entry, const Real* source, bool counts) {
        cp_async_or_zero(&entry, source, counts);
      });
    for_each_cell(from, words, [&](int entry, int vector, const Real* source, Index stride, int lines) {
      UNROLLED for (int i = 0; i < kWordEntries; ++i, source += stride)
        cp_async_or_zero(word_at(entry, vector, i), reinterpret_cast<const Word*>(source), i < lines);
    });
  }

  // An inverse stores only from the view's `lowest` on.
  void store(const View& to, Words words) {
    if (words == kNowhere)
      return for_each_entry(to, [](Real entry, Real* address, bool counts) {
        if (counts) *address = entry;
      });
    for_each_cell(to, words, [&](int entry, int vector, Real* address, Index stride, int lines) {
      if (kInverts && entry - vector < to.lowest) return;
      Cell cell;
      UNROLLED for (int i = 0; i < kWordEntries; ++i) cell.at[i] = *word_at(entry, vector, i);
      if (kInverts && entry - vector == to.lowest)  // that is the diagonal of a symmetric result
        for_each_in_square<kWordEntries>([&](int i, int v) { cell.at[i].at[v] = cell.at[max(i, v)].at[min(i, v)]; });
      if (words == kInRows) cell = turned<kWordEntries>(cell);
      UNROLLED for (int i = 0; i < kWordEntries; ++i, address += stride)
        if (i < lines) *reinterpret_cast<Word*>(address) = cell.at[i];
    });
  }

 private:
  Word* word_at(int entry, int vector, int down) { return reinterpret_cast<Word*>(&at(entry, vector) + down * kWarp); }

  // These give neighbouring lanes neighbouring addresses.
  template <class Visit> void for_each_entry(const View& view, Visit visit) {
    const bool is_along = view.is_row_major();
    const int down = is_along ? 0 : 1, across = is_along ? kWarp / kBlock : 0;
    int entry = is_along ? lane() % kBlock : 0, vector = is_along ? lane() / kBlock : lane();
    Real* address = view.address(vector, entry);
#pragma unroll 4
    for (int turn = 0; turn < kBlock; ++turn, entry += down, vector += across) {
      const bool is_wanted = !kInverts || entry - vector >= view.lowest;
      visit(at(entry, vector), address, vector < view.rows && entry < view.columns && is_wanted);
      address += down * view.column_stride + across * view.row_stride;
    }
  }

  template <class Visit> void for_each_cell(const View& view, Words words, Visit visit) {
    constexpr int kDown = kBlock / kWordEntries, kAcross = kWarp / kWordEntries;
    const bool is_along = words == kInRows;
#pragma unroll 1
    for (unsigned cell = lane(), turn = 0; turn < kDown * kAcross / kWarp; ++turn, cell += kWarp) {
      const int entry = (is_along ? cell % kDown : cell / kAcross) * kWordEntries;
      const int vector = (is_along ? cell / kDown : cell % kAcross) * kWordEntries;
      const int entries_left = view.columns - entry, vectors_left = view.rows - vector;
      const int lines = min(entries_left, vectors_left) <= 0 ? 0 : is_along ? vectors_left : entries_left;
      visit(entry, vector, view.address(vector, entry), is_along ? view.row_stride : view.column_stride, lines);
    }
  }
};

using Reciprocals = Run<Reciprocal, kBlock>;

// A warp's arithmetic. Each square's terms are summed apart, which halves the error on Gaussian-process matrices.
// The zeros that an inverse's vector starts with are no terms: Inf or NaN in L must not reach it through them.
// `one` is the place of the 1 in the band's first vector, counted from the square's first column.
template <bool kIsBackward, bool kLinesAreRows> struct Step {
  static constexpr int place(int turn) { return kIsBackward ? kQuad - 1 - turn : turn; }
  static bool is_after(int entry, int other) { return kIsBackward ? entry < other : entry > other; }

  static void subtract_product(Patch& rest, const Square& square, const Slab& slab, int one) {
    const int edge = one / kQuad + own_vectors();
    Patch sums = {};
    UNROLLED for (int quad = 0; quad < kQuads; ++quad) {
      const Patch factors = square.patch<kLinesAreRows>(own_entries(), quad), solved = slab.own_patch(quad);
      UNROLLED for (int k = 0; k < kQuad; ++k)
        for_each_in_square<kQuad>([&](int i, int v) {
          const bool is_term = !kInverts || (is_after(v, k) ? is_after(quad, edge) : !is_after(edge, quad));
          Real& sum = sums.at[i].at[v];
          sum = is_term ? fma(factors.at[i].at[k], solved.at[k].at[v], sum) : sum;
        });
    }
    for_each_in_square<kQuad>([&](int i, int v) { rest.at[i].at[v] -= sums.at[i].at[v]; });
  }

  // Here a lane has one vector.
  static void substitute(const Square& square, const Reciprocals reciprocals, Slab& slab, int one) {
    Vector<kBlock> x, sums = {};
    UNROLLED for (int k = 0; k < kBlock; ++k) x.at[k] = slab.at(k, lane());
    const auto is_term = [&](int k) { return !kInverts || !is_after(one + lane(), k); };
    const auto add = [&](const Patch& factors, int i, int k) {
      sums.at[i] = is_term(k) ? fma(factors.at[i % kQuad].at[k % kQuad], x.at[k], sums.at[i]) : sums.at[i];
    };
    UNROLLED for (int turn = 0; turn < kQuads; ++turn) {
      const int quad = place(turn), first = quad * kQuad;
      const Patch triangle = square.patch<kLinesAreRows>(quad, quad);
      UNROLLED for (int done = 0; done < kQuad; ++done) {
        const int k = first + place(done);
        x.at[k] = reciprocals.at[k].times(x.at[k] - sums.at[k]);
        if (kInverts && is_term(k)) slab.at(k, lane()) = x.at[k];
        UNROLLED for (int later = done + 1; later < kQuad; ++later) add(triangle, first + place(later), k);
      }
      UNROLLED for (int later = turn + 1; later < kQuads; ++later) {
        const Patch factors = square.patch<kLinesAreRows>(place(later), quad);
        for_each_in_square<kQuad>([&](int k, int i) { add(factors, place(later) * kQuad + i, first + place(k)); });
      }
    }
    if (!kInverts)  // no load can pass a store, so they come last, except where that would spill registers
      UNROLLED for (int k = 0; k < kBlock; ++k) slab.at(k, lane()) = x.at[k];
  }
};

// A warp's vectors. Shared memory holds L's lower squares, its pivots' reciprocals, and each warp's slabs.
class Band {
 public:
  const int n, side;

  explicit Band(const BandSolve& solve)
      : n(solve.l.rows), side(divide_up(n, kBlock)), solve(solve), warps(blockDim.x / kWarp),
        warp(warp_in_block()), matrix(blockIdx.x / unsigned(solve.parts)),
        first_vector((Index(blockIdx.x % unsigned(solve.parts)) * warps + warp) * kWarp),
        vectors(min(solve.x.rows - first_vector, Index(kWarp))) {}

  void start_loading(int step, bool is_backward) const {
    const View l = factor(), lines = is_by_rows() ? l : l.transposed();
#pragma unroll 1
    for (int other = (is_backward ? step : 0) + warp; other < (is_backward ? side : step + 1); other += warps) {
      const int row = max(step, other), column = min(step, other);
      const View from = lines.from((is_by_rows() ? row : column) * kBlock, (is_by_rows() ? column : row) * kBlock);
      if (l_words == kNowhere) square(row, column).start_copying<1>(from);
      else square(row, column).start_copying<kWordEntries>(from);
    }
    if (!kInverts) slab(step).start_copying(view_of(solve.b, step), b_words);
  }

  void invert_pivots() const {
#pragma unroll 1
    for (int k = threadIdx.x; k < side * kBlock; k += blockDim.x) {
      const Real pivot = k < n && solve.l.highest == 0 ? *factor().address(k, k) : 1;
      reciprocals()[k / kBlock].at[k % kBlock] = Reciprocal::of(pivot);
    }
  }

  // A symmetric inverse's second sweep stops at the diagonal.
  bool wants(int step) const { return vectors > 0 && !(is_symmetric() && (step + 1) * kBlock <= first_vector); }

  void solve_step(int step, bool is_backward, bool is_first) const {
    if (is_by_rows() == is_backward) is_backward ? run<true, false>(step, is_first) : run<false, false>(step, is_first);
    else is_backward ? run<true, true>(step, is_first) : run<false, true>(step, is_first);
  }

  void store(int step) const {
    View x = view_of(solve.x, step);
    Words words = x_words;
    if (is_symmetric()) x.lowest = first_vector - step * kBlock;
#pragma unroll 1
    for (int turn = 0; turn <= is_symmetric(); ++turn) {
      slab(step).store(x, words);
      x.data += (step * kBlock - first_vector) * (x.row_stride - x.column_stride);  // on to the mirror image
      x = {x.data, x.column_stride, x.row_stride, x.rows, x.columns, x.lowest, x.highest, true};
      if (words != kNowhere) words = words == kInRows ? kInColumns : kInRows;
    }
  }

 private:
  const BandSolve& solve;
  const int warps, warp;
  const unsigned matrix;
  const Index first_vector;
  const int vectors;
  const Words l_words = words_of(solve.l), b_words = words_of(solve.b), x_words = words_of(solve.x);

  bool is_symmetric() const { return kInverts && solve.sweeps == 2; }
  bool is_by_rows() const {
    return l_words == kNowhere ? solve.l.column_stride < solve.l.row_stride : l_words == kInRows;
  }

  Square& square(int row, int column) const { return row_of(&shared_memory<Square>(), row)[column]; }
  Reciprocals* reciprocals() const { return reinterpret_cast<Reciprocals*>(&square(side, 0)); }
  Slab& slab(int step) const { return reinterpret_cast<Slab*>(reciprocals() + side)[warp * side + step]; }

  View whole(const Views& views, int rows) const {
    Real* const corner = views.data + matrix * views.batch_stride;
    return {corner, views.row_stride, views.column_stride, rows, n, -kWarp, kWarp, true};
  }
  View factor() const { return whole(solve.l, n); }
  View view_of(const Views& views, int step) const {
    View view = whole(views, vectors);
    view.data += first_vector * views.row_stride + step * kBlock * views.column_stride, view.columns -= step * kBlock;
    return view;
  }

  template <bool kIsBackward, bool kLinesAreRows> void run(int step, bool is_first) const {
    using Step = Step<kIsBackward, kLinesAreRows>;
    constexpr int kOnward = kIsBackward ? -1 : 1;
    const bool is_identity = kInverts && is_first, is_turned = !kInverts && is_first && b_words == kInRows;
    const int one = is_identity ? first_vector : side * kBlock;  // otherwise an inverse goes backward, with all terms
    const int start = kIsBackward ? min((one + kWarp) / kBlock, side) - 1 : is_identity ? one / kBlock : 0;
    Slab& own = slab(step);

    if (is_identity || is_turned || step != start) {
      Patch rest;
      if (is_identity) {
        const bool has_ones = step * kQuads + own_entries() == one / kQuad + own_vectors();
        for_each_in_square<kQuad>([&](int i, int v) { rest.at[i].at[v] = has_ones && i == v; });
      } else {
        rest = own.own_patch(own_entries());
        if (is_turned) rest = turned<kWordEntries>(rest);
      }
#pragma unroll 1
      for (int earlier = start; Step::is_after(step, earlier); earlier += kOnward) {
        const Square& factors = kIsBackward ? square(earlier, step) : square(step, earlier);
        Step::subtract_product(rest, factors, slab(earlier), one - earlier * kBlock);
      }
      own.set_own_patch(own_entries(), rest);
      __syncwarp();
    }
    if (!Step::is_after(start, step))
      Step::substitute(square(step, step), reciprocals()[step], own, one - step * kBlock);
    __syncwarp();
  }
};

extern "C" __global__ void __launch_bounds__(SM_THREADS, 1)
solve_bands(const __grid_constant__ BandSolve solve) {
  const Band band(solve);
  const int side = band.side, turns = solve.sweeps * side;
  const auto is_backward = [&](int turn) { return solve.ends_backward && turn >= turns - side; };
  const auto step_at = [&](int turn) { return is_backward(turn) ? turns - 1 - turn : turn; };
  pdl_launch_dependents();
  pdl_wait();

#pragma unroll 1
  for (int turn = -kStepsAhead; turn < turns; ++turn) {
    const int ahead = turn + kStepsAhead;
    if (ahead < side) band.start_loading(step_at(ahead), is_backward(ahead));
    cp_async_commit_group();
    if (turn == -1) band.invert_pivots();
    if (turn < 0) continue;
    if (turn < side) cp_async_wait_group<kStepsAhead>(), __syncthreads();
    if (!band.wants(step_at(turn))) continue;
    band.solve_step(step_at(turn), is_backward(turn), turn < side);
    if (turn >= turns - side) band.store(step_at(turn));
  }
}
