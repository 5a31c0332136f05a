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

// The entries of the strips above a cluster's, which each warp fetches for itself. One poll is always under way.
class Receiver {
 public:
  Receiver(const Handoff* handoffs, int far_strips, Row* received)
      : handoffs(handoffs), far_strips(far_strips), received(received) {}

  void start() {
    end = 0;
    if (far_strips) poll();
  }

  const Row& await(int strip) {
    if (strip == end) {
      first = end;
      while (keep_those_full(), end == first) poll();
      if (end < far_strips) poll();
    }
    return received[strip - first];
  }

 private:
  const Handoff* const handoffs;
  const int far_strips;
  Row* const received;
  Handoff::Polled seen[kPolled];
  int first, end;

  void poll() { UNROLLED for (int i = 0; i < kPolled; ++i) seen[i] = handoffs[min(end + i, far_strips - 1)].poll(); }

  void keep_those_full() {
    unsigned full = kPolled;
    __syncwarp();
    UNROLLED for (int i = kPolled - 1; i >= 0; --i) {
      received[i].at[lane()] = seen[i].entry(0);
      if (!seen[i].bits[0]) full = i;
    }
    end = first + __reduce_min_sync(kAllLanes, full);
    __syncwarp();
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
  Vector<kNear + 1> band[kWarp];
  constexpr int kAhead = LATE == 2 ? 8 : 0;
  UNROLLED for (int i = 0; i < kAhead; ++i) band[i] = storage.band[i];
  Real sum = 0;
  UNROLLED for (int i = 0; i <= kNear; ++i) left.at[i] = from_lane(i, rest);
  UNROLLED for (int i = 0; i < kWarp; ++i) {
    if (i + kAhead < kWarp) band[i + kAhead] = storage.band[i + kAhead];
    if (kAhead && i % 4 == 0) __syncwarp();
    const Vector<kNear + 1> near = band[i];
    if (LATE && i >= kNear) {
      Real early = near.at[0] * x.at[i - kNear];
      UNROLLED for (int k = 1; k < kNear - 1; ++k) early = fma(near.at[k], x.at[i - kNear + k], early);
      left.at[i] = fma(-near.at[kNear - 1], x.at[i - 1], left.at[i] - early);
    } else
    UNROLLED for (int k = max(i - kNear, 0); k < i; ++k) left.at[i] = fma(-near.at[k - i + kNear], x.at[k], left.at[i]);
    x.at[i] = Reciprocal{kRaises ? from_lane(i, raise) : 1, near.at[kNear]}.times(left.at[i]);
    sum = fma(row.at[i], x.at[i], sum);
    if (i + kNear + 1 < kWarp) left.at[i + kNear + 1] = from_lane(i + kNear + 1, rest - sum);
  }
  solved = x;
  __syncwarp();
}

struct LoneSolve { FIELDS_OF(LoneSolve, first, last, sweeps, share, stages, cluster, work_index, handoffs); };

// Thread blocks with consecutive shares of a matrix, or one alone. Each has room for the entries of all their strips,
// and sends its own to those below it.
class Cluster {
 public:
  Share share;
  int first, end;  // of its strips

  // The start of shared memory.
  struct Inbox {
    uint4 work;
    Mbarrier filled;
  };

  Cluster(const LoneSolve& solve, int strips, Entries* entries)
      : size(CLUSTERS ? solve.cluster : 1), rank(blockIdx.x % size), each(solve.share), entries(entries) {
    Inbox& inbox = shared_memory<Inbox>();
#pragma unroll 1
    for (int strip = threadIdx.x; strip < size * each; strip += blockDim.x) entries[strip].finished.init(1);
    if (threadIdx.x == 0) inbox.filled.init(1);
    sync();
    pdl_launch_dependents();
    pdl_wait();

    unsigned work = blockIdx.x / size;
    if (size * each < strips) {
      if (rank == 0 && threadIdx.x == 0) announce(inbox, next_work(true, solve.work_index, 0));
      if (rank > 0 && threadIdx.x == 0) expect(inbox.filled, sizeof inbox.work);
      await(inbox.filled, rank > 0, 0);
      work = uniform(inbox.work.x);
    }
    const unsigned batch = solve.first.batch;
    first = work / batch * size * each, end = min(first + int(size) * each, strips);
    share = {int(work % batch), first + rank * each, min(first + (rank + 1) * each, strips)};
  }

  // The second sweep reads what other warps have written in the first.
  void start_sweep(int turn) const {
    if (turn) sync();
#pragma unroll 1
    for (int strip = first + threadIdx.x; strip < share.first && share.first < end; strip += blockDim.x)
      expect(entries[strip - first].finished, sizeof(Row));
  }

  Row& solved(int strip) const { return entries[strip - first].solved; }

  const Row& await(int strip, int turn) const {
    await(entries[strip - first].finished, strip < share.first, turn);
    return solved(strip);
  }

  void publish(int strip) const {
    Entries& own = entries[strip - first];
    if (lane() == 0) own.finished.arrive();
#if CLUSTERS
    constexpr int kWords = sizeof(Row) / sizeof(uint4);
    uint4& word = reinterpret_cast<uint4*>(&own.solved)[lane() % kWords];
#pragma unroll 1
    for (int to = rank + 1 + lane() / kWords; first + to * each < end; to += kWarp / kWords)
      own.finished.st_async(to, &word, word);
#endif
  }

 private:
  const unsigned size;
  const int rank, each;
  Entries* const entries;

  void sync() const { size > 1 ? cluster_sync() : __syncthreads(); }

  void announce(Inbox& inbox, unsigned work) const {
#if CLUSTERS
#pragma unroll 1
    for (int to = 1; to < size; ++to) inbox.filled.st_async(to, &inbox.work, {work});
#endif
    inbox.work = {work}, inbox.filled.arrive();
  }

#if CLUSTERS
  static void expect(Mbarrier& barrier, int bytes) { barrier.arrive_expect_tx(bytes); }
  static void await(Mbarrier& barrier, bool is_remote, int phase) {
    if (SPIN == 1 && !is_remote) { while (!barrier.test_wait(phase)) continue; }
    else if (SPIN == 2) barrier.wait(phase); else
    is_remote ? barrier.wait_for_cluster(phase) : barrier.wait(phase);
  }
#else
  static void expect(Mbarrier&, int) {}
  static void await(Mbarrier& barrier, bool, int phase) { barrier.wait(phase); }
#endif
};

// Shared memory holds the cluster's inbox, each warp's squares and storage, and each strip's entries.
extern "C" __global__ void __launch_bounds__(SM_THREADS, 1)
solve_lone(const __grid_constant__ LoneSolve solve) {
  const int n = solve.first.l.rows, strips = divide_up(n, kWarp), stages = solve.stages, warps = blockDim.x / kWarp;
  Square* const rings = reinterpret_cast<Square*>(&shared_memory<Cluster::Inbox>() + 1);
  WarpStorage* const storages = reinterpret_cast<WarpStorage*>(rings + warps * stages);
  WarpStorage& storage = storages[warp_in_block()];
  const Cluster cluster(solve, strips, reinterpret_cast<Entries*>(storages + warps));
  const Share& share = cluster.share;
  Handoff* const handoffs = solve.handoffs + Index(share.group) * strips;
  Receiver receiver(handoffs, cluster.first, storage.received);

#pragma unroll 1
  for (int turn = 0; turn < solve.sweeps; ++turn) {
    const Sweep& sweep = turn ? solve.last : solve.first;
    const View l = sweep.l.view(share.group), b = sweep.b.view(share.group), x = sweep.x.view(share.group);
    const auto b_in = [&](int strip) {
      const int own = strip * kWarp + lane();
      return strip < share.end && own < n ? *b.address(0, own) : 0;
    };
    SquareStream squares(l, share, rings + warp_in_block() * stages, stages);
    cluster.start_sweep(turn);
    Real next_b = b_in(share.first_of_warp());

#pragma unroll 1
    for (int strip = share.first_of_warp(); strip < share.end; strip = share.after(strip)) {
      const int own = strip * kWarp + lane();
      double total = next_b;  // so that its error does not grow with the row's length
      next_b = b_in(share.after(strip));
      receiver.start();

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
        rest = from_lane(lane(), Real(total -= last_sum));  // or the compiler would leave that until after the wait
        squares.advance();
        last_sum = dot(row, column < cluster.first ? receiver.await(column) : cluster.await(column, turn));
      }

      Row& solved = cluster.solved(strip);
      if (raises) substitute<true>(diagonal, storage, rest - last_sum, reciprocal.raise, solved);
      else substitute<false>(diagonal, storage, rest - last_sum, 1, solved);
      const Real entry = solved.at[lane()];
      cluster.publish(strip);
      if (cluster.end < strips) handoffs[strip].store({entry});
      if (own < n) *x.address(0, own) = entry;
    }
  }
}
