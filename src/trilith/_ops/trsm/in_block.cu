// Systems that fit in shared memory. A thread block takes a few matrices, and a thread one or two of their vectors.
//
// It solves with a lower triangle L, with its transpose, or with one after the other. L is loaded once, as it lies in
// memory. Each step solves kWidth entries of every vector: those of later steps are still arriving meanwhile, and
// those of earlier ones leaving.
#include "_kernels/view.cuh"

constexpr int kWidth = WIDTH, kOwnVectors = OWN_VECTORS;
constexpr bool kInverts = INVERTS;
constexpr int kQuad = 4, kQuads = kWidth / kQuad, kStepsAhead = AHEAD;

using Quad = Vector<kQuad>;
using Patch = Run<Quad, kQuad>;                 // 4x4 entries of a triangle, by rows
using Tile = Run<Vector<kWidth>, kOwnVectors>;  // a step's entries of a thread's vectors

// A part of L, by rows or by columns. On L's diagonal are reciprocals.
struct Square {
  Quad lines[kWidth][kQuads];

  Real& at(int line, int place) { return reinterpret_cast<Real*>(lines)[line * kWidth + place]; }
};

// A step's entries of one vector, padded against bank conflicts.
struct Piece {
  Real at[kWidth + 1];
};

// A team of kWidth neighbouring lanes copies a square of entries, each lane going down a column of it.
inline int lane_in_team() { return threadIdx.x % kWidth; }

// Calls `visit(matrix, part)` for so many parts of each matrix, which the teams share out. Their numbers are small
// enough for a float to divide them.
template <class Visit> void for_each_of_team(int matrices, int parts, Visit visit) {
  const float reciprocal = estimate_reciprocal(float(parts));
#pragma unroll 1
  for (int item = threadIdx.x / kWidth; item < matrices * parts; item += blockDim.x / kWidth) {
    const int matrix = (item + 0.5f) * reciprocal;
    visit(matrix, item - matrix * parts);
  }
}

// Calls `visit(row, column, address)` for the entries that count in the square at the view's corner.
template <class Visit> void for_each_in_square(const View& view, Visit visit) {
  const int column = lane_in_team(), stride = view.row_stride;
  const Range rows = view.transposed().columns_in(column);
  Real* address = view.address(0, column);
  if (rows.end >= kWidth && view.lowest <= 1 - kWidth && view.highest >= kWidth - 1 && stride == view.row_stride) {
    UNROLLED for (int row = 0; row < kWidth; ++row) visit(row, column, address + Index(stride) * row);
  } else {
#pragma unroll 4
    for (int row = 0; row < min(rows.end, kWidth); ++row, address += view.row_stride)
      if (row >= rows.first) visit(row, column, address);
  }
}

// So many entries at a time if any of them counts, and otherwise zeros.
template <int kCount> void start_copying(Square& square, const View& lines) {
  constexpr int kLanesInLine = kWidth / kCount;
  const int line = lane_in_team() / kLanesInLine, place = lane_in_team() % kLanesInLine * kCount;
  const unsigned counted = lines.rows_with<kCount>(line, place);
  const Real* from = lines.address(line, place);
  UNROLLED for (int down = 0; down < kWidth; down += kCount, from += kCount * lines.row_stride)
    cp_async_or_zero(&square.at(line + down, place), reinterpret_cast<const Vector<kCount>*>(from), counted >> down & 1);
}

template <class Visit> void for_each_in_tile(Visit visit) {
  UNROLLED for (int v = 0; v < kOwnVectors; ++v)
    UNROLLED for (int i = 0; i < kWidth; ++i) visit(v, i);
}

// The order of a sweep. It is known when compiling, as is the layout, so that undoing both only renames registers.
template <bool kBackward, bool kIsByRows> struct Order {
  static constexpr bool kIsBackward = kBackward;

  static constexpr int place(int turn, int count) { return kIsBackward ? count - 1 - turn : turn; }

  static Patch patch(const Square& square, int row, int column) {
    constexpr bool kLinesAreRows = kIsByRows != kIsBackward;
    const int top = place(kLinesAreRows ? row : column, kQuads), quad = place(kLinesAreRows ? column : row, kQuads);
    Patch patch;
    UNROLLED for (int line = 0; line < kQuad; ++line) {
      const Quad entries = square.lines[top * kQuad + place(line, kQuad)][quad];
      UNROLLED for (int k = 0; k < kQuad; ++k)
        patch.at[kLinesAreRows ? line : k].at[kLinesAreRows ? k : line] = entries.at[place(k, kQuad)];
    }
    return patch;
  }
};

// Sums of one square's terms. They are kept apart from the others, which halves the error on Gaussian-process matrices.
// The zeros that an inverse's vector starts with are no terms: Inf or NaN in L must not reach it through them.
struct Sums {
  unsigned terms[kOwnVectors];  // a bit for each entry
  Tile tile = {};

  bool is_term(int v, int k) const { return !kInverts || terms[v] >> k & 1; }

  // Those of entry k, for one quad of rows, from its row `top` on.
  void add(const Patch& patch, int quad, int top, const Tile& solved, int k) {
    UNROLLED for (int v = 0; v < kOwnVectors; ++v)
      UNROLLED for (int i = top; i < kQuad; ++i) {
        Real& sum = tile.at[v].at[quad * kQuad + i];
        sum = is_term(v, k) ? fma(patch.at[i].at[k % kQuad], solved.at[v].at[k], sum) : sum;
      }
  }

  // Those of a quad of entries, for the quads of rows from `top` on.
  template <class Order> void add(const Square& square, int top, const Tile& solved, int column) {
    UNROLLED for (int row = top; row < kQuads; ++row) {
      const Patch patch = Order::patch(square, row, column);
      UNROLLED for (int k = 0; k < kQuad; ++k) add(patch, row, 0, solved, column * kQuad + k);
    }
  }
};

struct InBlockSolve { FIELDS_OF(InBlockSolve, l, b, x, mirror, batch, sweeps, ends_backward, matrices, height, parts); };

// A thread block's systems. In shared memory each matrix has its lower squares and its reciprocals' `raise`, in an odd
// number of words. Each step's pieces follow: those of all threads' first vectors, and then of their second ones.
class ResidentSystems {
 public:
  const int n, side;

  explicit ResidentSystems(const InBlockSolve& solve)
      : n(solve.l.rows), side(divide_up(n, kWidth)), solve(solve), height(solve.height),
        threads(solve.matrices * height), is_by_rows(solve.l.column_stride <= solve.l.row_stride) {
    const unsigned parts = solve.parts;
    first_matrix = blockIdx.x / parts * solve.matrices, first_vector = Index(blockIdx.x % parts) * height * kOwnVectors;
    matrices = min(solve.matrices, solve.batch - first_matrix);
    vectors = min(Index(height * kOwnVectors), solve.x.rows - first_vector);
    own_matrix = threadIdx.x / height, own_vector = first_vector + threadIdx.x % height;
  }

  // Sets what no load does: an inverse's identity, or zeros past n, where a backward sweep starts.
  void prepare() const {
    if (own_matrix >= matrices) return;
    UNROLLED for (int v = 0; v < kOwnVectors; ++v) {
      if (!kInverts)
#pragma unroll 1
        for (int index = n; index < side * kWidth; ++index) own_piece(side - 1, v).at[index % kWidth] = 0;
      else {
#pragma unroll 1
        for (int step = 0; step < side; ++step) own_piece(step, v) = {};
        const unsigned one = own_vector + v * height;
        if (one < n) own_piece(one / kWidth, v).at[one % kWidth] = 1;
      }
    }
  }

  void start_loading(int step, bool is_backward) const {
    const Views& l = solve.l;
    const View first = {l.data + first_matrix * l.batch_stride, l.row_stride, l.column_stride, n, n, -n, int(l.highest)};
    const Index offsets = Index(l.data) | (l.batch_stride | max(l.row_stride, l.column_stride) | n) * sizeof(Real);
    const bool has_words = min(l.row_stride, l.column_stride) == 1 && offsets % sizeof(Word) == 0;
    for_each_of_team(matrices, is_backward ? side - step : step + 1, [&](int matrix, int part) {
      const int row = is_backward ? step + part : step, column = is_backward ? step : part;
      View lines = first.from(row * kWidth, column * kWidth);
      lines.data += matrix * l.batch_stride;
      if (!is_by_rows) lines = lines.transposed();
      if (has_words) start_copying<kWordEntries>(square_of(matrix, row, column), lines);
      else start_copying<1>(square_of(matrix, row, column), lines);
    });
    if (!kInverts) for_each_entry_of(solve.b, step, [](Real& entry, const Real* from) { cp_async(&entry, from); });
  }

  void invert_pivots(int step) const {
    const int k = lane_in_team();
    const bool counts = solve.l.highest == 0 && step * kWidth + k < n;
#pragma unroll 1
    for (int matrix = threadIdx.x / kWidth; matrix < matrices; matrix += blockDim.x / kWidth) {
      Real& pivot = square_of(matrix, step, step).at(k, k);
      const Reciprocal reciprocal = Reciprocal::of(counts ? pivot : 1);
      pivot = reciprocal.of_raised, raises_of(matrix)[step].at[k] = reciprocal.raise;
    }
  }

  void substitute(int step, bool is_backward) const {
    if (own_matrix >= matrices) return;
    if (is_by_rows) is_backward ? substitute<Order<true, true>>(step) : substitute<Order<false, true>>(step);
    else is_backward ? substitute<Order<true, false>>(step) : substitute<Order<false, false>>(step);
  }

  void store(int step) const {
#pragma unroll 1
    for (int turn = 0; turn < (kInverts && !solve.mirror.is_empty() ? 2 : 1); ++turn)
      for_each_entry_of(turn ? solve.mirror : solve.x, step, [](Real entry, Real* to) { *to = entry; });
  }

 private:
  const InBlockSolve& solve;
  const int height, threads;
  const bool is_by_rows;
  Index first_matrix, first_vector;
  int matrices, vectors, own_matrix, own_vector;

  Word* words_of(int matrix) const {
    const int entries = (row_start(side) * kWidth + side) * kWidth;
    return &shared_memory<Word>() + matrix * (entries / kWordEntries | 1);
  }
  Square& square_of(int matrix, int row, int column) const {
    return row_of(reinterpret_cast<Square*>(words_of(matrix)), row)[column];
  }
  Vector<kWidth>* raises_of(int matrix) const { return reinterpret_cast<Vector<kWidth>*>(&square_of(matrix, side, 0)); }
  Piece* pieces_of(int step, int v) const {
    return reinterpret_cast<Piece*>(words_of(solve.matrices)) + (step * kOwnVectors + v) * threads;
  }
  Piece& own_piece(int step, int v) const { return pieces_of(step, v)[threadIdx.x]; }

  // Calls `visit(entry in shared memory, its address)` for a step's entries that count. Lanes go along the smaller
  // stride, unless there are too few vectors for that.
  template <class Visit> void for_each_entry_of(const Views& views, int step, Visit visit) const {
    const bool is_along = views.column_stride <= views.row_stride || height < kWidth / 2;
    const int left = step * kWidth;
    Real* const corner = views.data + first_matrix * views.batch_stride + first_vector * views.row_stride + left * views.column_stride;
    for_each_of_team(matrices, divide_up(height, kWidth), [&](int matrix, int part) {
      UNROLLED for (int v = 0; v < kOwnVectors; ++v) {
        const int top = v * height + part * kWidth, rows = min(vectors, (v + 1) * height) - top;
        const int lowest = kInverts && views.lowest >= 0 ? views.lowest + first_vector + top - left : -kWidth;
        const View band = {corner + matrix * views.batch_stride + top * views.row_stride, views.row_stride, views.column_stride, rows, n - left, lowest, kWidth};
        Piece* pieces = pieces_of(step, v) + matrix * height + part * kWidth;
        if (is_along) for_each_in_square(band, [&](int i, int k, Real* at) { visit(pieces[i].at[k], at); });
        else for_each_in_square(band.transposed(), [&](int k, int i, Real* at) { visit(pieces[i].at[k], at); });
      }
    });
  }

  template <class Order> Tile own_tile(int step) const {
    Tile tile;
    for_each_in_tile([&](int v, int i) { tile.at[v].at[i] = own_piece(step, v).at[Order::place(i, kWidth)]; });
    return tile;
  }

  // All lanes go through the same squares together, so that those of one matrix share their loads.
  // An inverse's first sweep starts each vector at its one. The second stops it there.
  template <class Order> void substitute(int step) const {
    const bool is_second = Order::kIsBackward && solve.sweeps == 2;
    if (kInverts && is_second && (step + 1) * kWidth <= own_vector) return;
    const auto sums_for = [&](int turn) {
      Sums sums;
      UNROLLED for (int v = 0; v < kOwnVectors; ++v) {
        const int one = Order::place(own_vector + v * height, side * kWidth) - turn * kWidth;
        sums.terms[v] = ~0u << (is_second ? 0 : min(max(one, 0), kWidth));
      }
      return sums;
    };
    const auto has_terms = [](const Sums& sums) { return sums.is_term(Order::place(0, kOwnVectors), kWidth - 1); };

    const int last = Order::place(step, side);
    if (!has_terms(sums_for(last))) return;
    Tile rest = own_tile<Order>(step);
#pragma unroll 1
    for (int turn = 0; turn < last; ++turn) {
      Sums sums = sums_for(turn);
      if (!has_terms(sums)) continue;
      const int earlier = Order::place(turn, side);
      const Square& square = square_of(own_matrix, max(step, earlier), min(step, earlier));
      const Tile solved = own_tile<Order>(earlier);
      UNROLLED for (int quad = 0; quad < kQuads; ++quad) sums.add<Order>(square, 0, solved, quad);
      for_each_in_tile([&](int v, int i) { rest.at[v].at[i] -= sums.tile.at[v].at[i]; });
    }

    Sums sums = sums_for(last);
    const Square& square = square_of(own_matrix, step, step);
    const Vector<kWidth> raises = raises_of(own_matrix)[step];
    UNROLLED for (int quad = 0; quad < kQuads; ++quad) {
      const Patch triangle = Order::patch(square, quad, quad);
      UNROLLED for (int i = 0, k = quad * kQuad; i < kQuad; ++i, ++k) {
        const Reciprocal reciprocal = {raises.at[Order::place(k, kWidth)], triangle.at[i].at[i]};
        UNROLLED for (int v = 0; v < kOwnVectors; ++v) rest.at[v].at[k] = reciprocal.times(rest.at[v].at[k] - sums.tile.at[v].at[k]);
        sums.add(triangle, quad, i + 1, rest, k);
      }
      sums.add<Order>(square, quad + 1, rest, quad);
    }
    for_each_in_tile([&](int v, int i) {
      if (sums.is_term(v, i)) own_piece(step, v).at[Order::place(i, kWidth)] = rest.at[v].at[i];
    });
  }
};

extern "C" __global__ void __launch_bounds__(SM_THREADS, 1)
solve_in_block(const __grid_constant__ InBlockSolve solve) {
  const ResidentSystems systems(solve);
  const int side = systems.side, turns = solve.sweeps * side;
  const auto is_backward = [&](int turn) { return solve.ends_backward && turn >= turns - side; };
  const auto step_at = [&](int turn) { return is_backward(turn) ? turns - 1 - turn : turn; };
  pdl_launch_dependents();
  systems.prepare();
  pdl_wait();

#pragma unroll 1
  for (int turn = -kStepsAhead; turn < turns; ++turn) {
    const int ahead = turn + kStepsAhead;
    if (ahead < side) systems.start_loading(step_at(ahead), is_backward(ahead));
    cp_async_commit_group();
    if (turn < 0) continue;
    if (turn < side) {
      cp_async_wait_group<kStepsAhead>(), __syncthreads();
      systems.invert_pivots(step_at(turn));
      __syncthreads();
    }
    systems.substitute(step_at(turn), is_backward(turn));
    if (turn >= turns - side) __syncthreads(), systems.store(step_at(turn));
  }
}
