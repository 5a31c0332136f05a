// One vector against a factor of any size. Its time is a chain through every row, so all else is done ahead of that.
//
// Strips are shared out as in streamed.cu, but a lane has one row. It holds its part of a square in registers before
// the entries arrive that those are to be multiplied by, and its part of the diagonal square from the start.
#include "_ops/trsm/strips.cuh"

constexpr int kNear = 3;    // the entries just left of a pivot, whose terms hide the latency of a shuffle
constexpr int kPolled = 4;  // strips that a warp asks the workspace for at once

constexpr int kPitch = kWarp + kWordEntries;  // of a square's lines, against bank conflicts

using Row = Vector<kWarp>;

// 32x32 entries of the factor, by rows or by columns.
struct Square {
  Word lines[kWarp][kPitch / kWordEntries];

  Real& at(int line, int place) { return reinterpret_cast<Real*>(lines[line])[place]; }
};
static_assert(sizeof(Square) == SQUARE_BYTES);

// A strip's entries of x.
struct Entries {
  Row solved;
  Mbarrier finished;
};
static_assert(sizeof(Entries) == ENTRIES_BYTES);

struct WarpStorage {
  Vector<kNear + 1> band[kWarp];  // each row's near entries, and its reciprocal
  Row received[kPolled];
};
static_assert(sizeof(WarpStorage) == WARP_BYTES);

// The squares of a warp's strips: first a strip's diagonal one, and then the others from the left.
class SquareStream {
 public:
  SquareStream(const View& l, const Share& share, Square* ring, int stages)
      : factor(l), is_wide(factor.has_lines_of_words()), flip(is_wide && factor.is_reversed ? kWordEntries - 1 : 0),
        end(share.end), ring(ring), stages(stages), strip(share.first_of_warp()) {
    const int count = is_wide ? kWordEntries : 1, lanes_in_line = kWarp / count;
    own_line = lane() / lanes_in_line, own_place = lane() % lanes_in_line * count;
    own_corner = factor.lines.address(own_line, own_place + flip);
#pragma unroll 1
    for (int each = 0; each < stages; ++each) advance();
  }

  // Waits for the next square, and returns this lane's row of it.
  Row own_row() const {
    await_oldest_of(stages);
    Row row;
    if (!factor.is_by_rows) UNROLLED for (int k = 0; k < kWarp; ++k) row.at[k] = own_entry(k);
    else if (flip) read_line<kWordEntries - 1>(row);
    else read_line<0>(row);
    return row;
  }

  Real own_entry(int k) const { return factor.is_by_rows ? ring[stage].at(lane(), k ^ flip) : ring[stage].at(k, lane() ^ flip); }

  // A later square takes its place.
  void advance() {
    __syncwarp();
    if (strip < end) {
      is_wide ? start_copying<kWordEntries>() : start_copying<1>();
      if (++turn > strip) strip = Share::after(strip), turn = 0;
    }
    cp_async_commit_group();
    stage = stage + 1 < stages ? stage + 1 : 0;
  }

 private:
  const FactorLines factor;
  const bool is_wide;
  const int flip;  // whole words are copied, so in a line that runs backwards each has its entries reversed
  const int end;
  Square* const ring;
  const int stages;
  const Real* own_corner;
  int own_line, own_place, strip, turn = 0, stage = 0;

  template <int kFlip> void read_line(Row& row) const {
    UNROLLED for (int word = 0; word < kWarp / kWordEntries; ++word) {
      const Word entries = ring[stage].lines[lane()][word];
      UNROLLED for (int k = 0; k < kWordEntries; ++k) row.at[word * kWordEntries + k] = entries.at[k ^ kFlip];
    }
  }

  template <int kCount> void start_copying() const {
    const View& lines = factor.lines;
    const int column = turn ? turn - 1 : strip;
    const int top = (factor.is_by_rows ? strip : column) * kWarp, left = (factor.is_by_rows ? column : strip) * kWarp;
    const Real* source = own_corner + top * lines.row_stride + left * lines.column_stride;
    Real* const to = &ring[stage].at(own_line, own_place);
    const auto copy = [&](unsigned wanted) {
      UNROLLED for (int down = 0; down < kWarp; down += kCount, source += kCount * lines.row_stride)
        cp_async_or_zero(to + down * kPitch, reinterpret_cast<const Vector<kCount>*>(source), wanted >> down & 1);
    };
    if (turn && (strip + 1) * kWarp <= lines.rows) copy(~0u);
    else copy(lines.from(top, left).rows_with<kCount>(own_line, own_place));
  }
};

// The entries of the strips above a thread block's, which each warp fetches for itself.
class Receiver {
 public:
  Receiver(const Handoff* handoffs, int far_strips, Row* received) : handoffs(handoffs), far_strips(far_strips), received(received) {}

  const Row& await(int strip) {
    if (strip == 0 || strip == end) {
      first = end = strip;
      while (poll(), end == first) pause();
      __syncwarp();
    }
    return received[strip - first];
  }

 private:
  const Handoff* const handoffs;
  const int far_strips;
  Row* const received;
  int first = 0, end = 0;

  void poll() {
    Handoff::Polled seen[kPolled];
    UNROLLED for (int i = 0; i < kPolled; ++i) seen[i] = handoffs[min(first + i, far_strips - 1)].poll();
    __syncwarp();
    UNROLLED for (int i = 0; i < kPolled; ++i) received[i].at[lane()] = seen[i].entry(0);
    unsigned full = kPolled;
    UNROLLED for (int i = kPolled - 1; i >= 0; --i) full = seen[i].bits[0] ? full : i;
    end = first + __reduce_min_sync(kAllLanes, full);
  }

  // Hundreds of warps wait for the same words. Those that have time leave L2 to those whose turn is near.
  void pause() const {
    const int spare_strips = far_strips - first - 2 * kPolled;
    if (spare_strips > 0) __nanosleep(min(spare_strips * PAUSE, 1000));
  }
};

inline Real dot(const Row& row, const Row& shared) {
  const Row solved = shared;
  Real sums[4] = {};
  UNROLLED for (int k = 0; k < kWarp; ++k) sums[k % 4] = fma(row.at[k], solved.at[k], sums[k % 4]);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Every lane solves every row. A row's own lane sums all but its near terms, and sends what is left of it to the others
// while they are still solving the rows of those terms.
template <bool kRaises> void substitute(const Row& row, const WarpStorage& storage, Real rest, Real raise, Row& solved) {
  Row x, left;
  Real sum = 0;
  UNROLLED for (int i = 0; i <= kNear; ++i) left.at[i] = from_lane(i, rest);
  UNROLLED for (int i = 0; i < kWarp; ++i) {
    const Vector<kNear + 1> near = storage.band[i];
    UNROLLED for (int k = max(i - kNear, 0); k < i; ++k) left.at[i] = fma(-near.at[k - i + kNear], x.at[k], left.at[i]);
    x.at[i] = Reciprocal{kRaises ? from_lane(i, raise) : 1, near.at[kNear]}.times(left.at[i]);
    sum = fma(row.at[i], x.at[i], sum);
    if (i + kNear + 1 < kWarp) left.at[i + kNear + 1] = from_lane(i + kNear + 1, rest - sum);
  }
  solved = x;
  __syncwarp();
}

struct LoneSolve { FIELDS_OF(LoneSolve, first, last, sweeps, share, stages, work_index, handoffs); };

// Shared memory holds a word for the work's index, each warp's squares and storage, and each strip's entries.
extern "C" __global__ void __launch_bounds__(SM_THREADS, 1)
solve_lone(const __grid_constant__ LoneSolve solve) {
  const int n = solve.first.l.rows, strips = divide_up(n, kWarp), stages = solve.stages, warps = blockDim.x / kWarp;
  Square* const rings = reinterpret_cast<Square*>(&shared_memory<Word>() + 1);
  WarpStorage* const storages = reinterpret_cast<WarpStorage*>(rings + warps * stages);
  WarpStorage& storage = storages[warp_in_block()];
  Entries* const entries = reinterpret_cast<Entries*>(storages + warps);
  const Share share = Share::take(entries, solve.share, strips, solve.first.batch, solve.work_index);
  Handoff* const handoffs = solve.handoffs + Index(share.group) * strips;
  Receiver receiver(handoffs, share.first, storage.received);

#pragma unroll 1
  for (int turn = 0; turn < solve.sweeps; ++turn) {
    if (turn) __syncthreads();
    const Sweep& sweep = turn ? solve.last : solve.first;
    const View l = sweep.l.view(share.group), b = sweep.b.view(share.group), x = sweep.x.view(share.group);
    const auto b_in = [&](int strip) { return strip < share.end && strip * kWarp + lane() < n ? *b.address(0, strip * kWarp + lane()) : 0; };
    Real next_b = b_in(share.first_of_warp());
    SquareStream squares(l, share, rings + warp_in_block() * stages, stages);

#pragma unroll 1
    for (int strip = share.first_of_warp(); strip < share.end; strip = share.after(strip)) {
      const int own = strip * kWarp + lane();
      double total = next_b;  // so that its error does not grow with the row's length
      next_b = b_in(share.after(strip));

      const Row diagonal = squares.own_row();
      const Reciprocal reciprocal = Reciprocal::of(l.columns_in(own).has(own) ? squares.own_entry(lane()) : 1);
      const bool raises = any_lane(reciprocal.raise != 1);
      Vector<kNear + 1> near;
      UNROLLED for (int k = 0; k < kNear; ++k) near.at[k] = squares.own_entry(max(lane() - kNear + k, 0));
      near.at[kNear] = reciprocal.of_raised, storage.band[lane()] = near;
      squares.advance();

      Real last_sum = 0, rest = total;
#pragma unroll 1
      for (int column = 0; column < strip; ++column) {
        const Row row = squares.own_row();
        rest = from_lane(lane(), Real(total -= last_sum));
        squares.advance();
        const bool is_far = column < share.first;
        if (!is_far) entries[column - share.first].finished.wait(turn);
        last_sum = dot(row, is_far ? receiver.await(column) : entries[column - share.first].solved);
      }

      Entries& solved = entries[strip - share.first];
      if (raises) substitute<true>(diagonal, storage, rest - last_sum, reciprocal.raise, solved.solved);
      else substitute<false>(diagonal, storage, rest - last_sum, 1, solved.solved);
      const Real entry = solved.solved.at[lane()];
      if (lane() == 0) solved.finished.arrive();
      if (share.end < strips) handoffs[strip].store({entry});
      if (own < n) *x.address(0, own) = entry;
    }
  }
}
