// One vector against a factor of any size. Its time is a chain through every row, so all else is done ahead of that.
//
// A warp takes one strip, and a lane one row. It holds its part of a square in registers before the entries arrive that
// those are to be multiplied by, and its part of the diagonal square from the start.
#include "_ops/trsm/strips.cuh"

constexpr int kNear = 3;         // the entries just left of a pivot, whose terms hide the latency of a shuffle
constexpr int kPolled = POLLED;  // strips that a warp asks the workspace for at once

using Row = Vector<kWarp>;

// 32x32 entries of the factor, by rows or by columns.
struct Square {
  static constexpr int kPitch = kWarp + kWordEntries;  // against bank conflicts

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

// The squares of a strip: first the diagonal one, and then the others from the left.
class SquareStream {
 public:
  SquareStream(const View& l, int strip, Square* ring, int stages)
      : factor(l), is_wide(factor.has_lines_of_words()), flip(is_wide && factor.is_reversed ? kWordEntries - 1 : 0),
        strip(strip), end(strip * kWarp < l.rows ? strip : -1), is_whole((strip + 1) * kWarp <= l.rows),
        step(kWarp * l.column_stride), ring(ring), stages(stages) {
    own_line = is_wide ? lane() / (kWarp / kWordEntries) : 0;
    own_place = is_wide ? lane() % (kWarp / kWordEntries) * kWordEntries : lane();
    own_start = factor.lines.address(own_line, own_place + flip) + strip * kWarp * l.row_stride;
#pragma unroll 1
    for (int each = 0; each < stages; ++each) advance();
  }

  // Waits for the next square, and returns this lane's row of it.
  Row own_row() const {
    await_oldest_of(stages);
    Row row;
    if (!factor.is_by_rows) UNROLLED for (int k = 0; k < kWarp; ++k) row.at[k] = own_entry(k);
    else if (flip) __syncwarp(), read_line<kWordEntries - 1>(row);  // keeps the branch from becoming 32 selects
    else read_line<0>(row);
    return row;
  }

  Real own_entry(int k) const {
    return factor.is_by_rows ? ring[stage].at(lane(), k ^ flip) : ring[stage].at(k, lane() ^ flip);
  }

  // A later square takes its place.
  void advance() {
    __syncwarp();
    if (next < end) is_wide ? start_copying<kWordEntries>() : start_copying<1>();
    cp_async_commit_group();
    ++next, stage = stage + 1 < stages ? stage + 1 : 0;
  }

 private:
  const FactorLines factor;
  const bool is_wide;
  const int flip;  // whole words are copied, so in a line that runs backwards each has its entries reversed
  const int strip, end;
  const bool is_whole;
  const Index step;
  Square* const ring;
  const int stages;
  const Real* own_start;
  int own_line, own_place, next = -1, stage = 0;

  template <int kFlip> void read_line(Row& row) const {
    UNROLLED for (int word = 0; word < kWarp / kWordEntries; ++word) {
      const Word entries = ring[stage].lines[lane()][word];
      UNROLLED for (int k = 0; k < kWordEntries; ++k) row.at[word * kWordEntries + k] = entries.at[k ^ kFlip];
    }
  }

  // Each lane copies so many entries at a time, if any of them counts.
  template <int kCount> void start_copying() const {
    const unsigned column = next < 0 ? strip : next;
    const Real* source = own_start + column * step;
    Real* const to = &ring[stage].at(own_line, own_place);
    const auto copy = [&](Range lines) {
      UNROLLED for (int down = 0; down < kWarp; down += kCount, source += kCount * factor.lines.row_stride)
        cp_async_or_zero(to + down * Square::kPitch, reinterpret_cast<const Vector<kCount>*>(source), lines.has(down));
    };
    if (next >= 0 && is_whole) return copy({0, kWarp});
    const View across = factor.square(strip, column).transposed();
    copy({across.columns_in(own_place).first - own_line, across.columns_in(own_place + kCount - 1).end - own_line});
  }
};

// The entries of the strips above a cluster's, which each warp fetches for itself. One poll is always under way.
class Receiver {
 public:
  Receiver(const Handoff* handoffs, int far_strips, Row* received)
      : handoffs(handoffs), far_strips(far_strips), received(received) {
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
  int first = 0, end = 0;

  // It may reach past the far strips, and the workspace has room for that.
  void poll() { UNROLLED for (int i = 0; i < kPolled; ++i) seen[i] = (handoffs + end)[i].poll(); }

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
// while they are still solving the rows of those terms. Only the general form raises pivots, and stops after `rows`.
template <bool kIsGeneral>
void substitute(const Row& row, const WarpStorage& storage, Real rest, Real raise, int rows, Row& solved) {
  Row x, left;
  Real sum = 0;
  UNROLLED for (int i = 0; i <= kNear; ++i) left.at[i] = from_lane(i, rest);
  UNROLLED for (int i = 0; i < kWarp; ++i) {
    if (kIsGeneral && i % 4 == 0 && i >= rows) break;
    const Vector<kNear + 1> near = storage.band[i];
    UNROLLED for (int k = max(i - kNear, 0); k < i; ++k)
      left.at[i] = fma(-near.at[k - i + kNear], x.at[k], left.at[i]);
    x.at[i] = Reciprocal{kIsGeneral ? from_lane(i, raise) : 1, near.at[kNear]}.times(left.at[i]);
    if (kIsGeneral) solved.at[i] = x.at[i];
    sum = fma(row.at[i], x.at[i], sum);
    if (i + kNear + 1 < kWarp) left.at[i + kNear + 1] = from_lane(i + kNear + 1, rest - sum);
  }
  if (!kIsGeneral) solved = x;
  __syncwarp();
}

struct LoneSolve { FIELDS_OF(LoneSolve, first, last, sweeps, stages, cluster, work_index, handoffs); };

// Thread blocks with consecutive strips of a matrix, or one alone. Each has room for the entries of all those strips,
// and sends its own to the thread blocks below it.
class Cluster {
 public:
  int matrix, first, end;

  // The start of shared memory.
  struct Inbox {
    uint4 work;
    Mbarrier filled;
  };

  // If it does not take all strips, its own come from an atomic index, top first. So it only ever waits for clusters
  // that are running.
  Cluster(const LoneSolve& solve, int strips, Entries* entries)
      : size(CLUSTERS ? solve.cluster : 1), rank(blockIdx.x % unsigned(size)), warps(blockDim.x / kWarp),
        entries(entries) {
    Inbox& inbox = shared_memory<Inbox>();
    if (threadIdx.x < size * warps) entries[threadIdx.x].finished.init(1);
    if (threadIdx.x == 0) inbox.filled.init(1);
    sync();
    pdl_launch_dependents();
    pdl_wait();

    matrix = blockIdx.x / unsigned(size), first = 0;
    if (size * warps < strips) {
      if (threadIdx.x == 0) rank ? expect(inbox.filled, sizeof inbox.work) : announce(atomicAdd(solve.work_index, 1));
      wait(inbox.filled, rank > 0, 0);
      const unsigned work = uniform(inbox.work.x), batch = solve.first.batch;
      matrix = work % batch, first = work / batch * size * warps;
    }
    end = min(first + size * warps, strips);
  }

  int top() const { return first + rank * warps; }  // this thread block's first strip
  Row& solved(int strip) const { return entries[strip - first].solved; }

  // The second sweep reads what other warps have written in the first.
  void start_sweep(int turn) const {
    if (turn) sync();
    if (threadIdx.x < rank * warps && top() < end) expect(entries[threadIdx.x].finished, sizeof(Row));
  }

  const Row& await(int strip, int turn) const {
    wait(entries[strip - first].finished, strip < top(), turn);
    return solved(strip);
  }

  void publish(int strip) const {
    Entries& own = entries[strip - first];
    if (lane() == 0) own.finished.arrive();
    constexpr int kWords = sizeof(Row) / sizeof(uint4);
    uint4& word = reinterpret_cast<uint4*>(&own.solved)[lane() % kWords];
#pragma unroll 1
    for (int to = rank + 1 + lane() / kWords; CLUSTERS && first + to * warps < end; to += kWarp / kWords)
      send(own.finished, to, word);
  }

 private:
  const int size, rank, warps;
  Entries* const entries;

  void sync() const { size > 1 ? cluster_sync() : __syncthreads(); }

  void announce(unsigned work) const {
    Inbox& inbox = shared_memory<Inbox>();
    inbox.work = {work};
#pragma unroll 1
    for (int to = 1; to < size; ++to) send(inbox.filled, to, inbox.work);
    inbox.filled.arrive();
  }

#if CLUSTERS
  static void send(Mbarrier& barrier, int to, uint4& word) { barrier.st_async(to, &word, word); }
  static void expect(Mbarrier& barrier, int bytes) { barrier.arrive_expect_tx(bytes); }
  static void wait(Mbarrier& barrier, bool is_sent, int phase) {
    is_sent ? barrier.wait_for_cluster(phase) : barrier.wait(phase);
  }
#else
  static void send(Mbarrier&, int, uint4&) {}
  static void expect(Mbarrier&, int) {}
  static void wait(Mbarrier& barrier, bool, int phase) { barrier.wait(phase); }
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
  const int strip = cluster.top() + warp_in_block(), own = strip * kWarp + lane();
  Handoff* const handoffs = solve.handoffs + Index(cluster.matrix) * strips;

#pragma unroll 1
  for (int turn = 0; turn < solve.sweeps; ++turn) {
    const Sweep& sweep = turn ? solve.last : solve.first;
    const View l = sweep.l.view(cluster.matrix);
    SquareStream squares(l, strip, rings + warp_in_block() * stages, stages);
    cluster.start_sweep(turn);
    if (strip >= strips) continue;
    const Real b = own < n ? *sweep.b.view(cluster.matrix).address(0, own) : 0;
    Real* const x = sweep.x.view(cluster.matrix).address(0, own);
    Receiver receiver(handoffs, cluster.first, storage.received);

    const Row diagonal = squares.own_row();
    const Reciprocal reciprocal = Reciprocal::of(l.columns_in(own).has(own) ? squares.own_entry(lane()) : 1);
    const int rows = n - strip * kWarp;
    const bool is_general = any_lane(reciprocal.raise != 1) || rows <= kWarp / 2;
    Vector<kNear + 1> near;
    UNROLLED for (int k = 0; k < kNear; ++k) near.at[k] = squares.own_entry(max(lane() - kNear + k, 0));
    near.at[kNear] = reciprocal.of_raised, storage.band[lane()] = near;
    squares.advance();

    double total = b;  // so that its error does not grow with the row's length
    Real last_sum = 0, rest = b;
#pragma unroll 1
    for (int column = 0; column < strip; ++column) {
      const Row row = squares.own_row();
      total -= last_sum;
      squares.advance();
      if (column + 1 == strip) rest = from_lane(lane(), Real(total));  // or it would be rounded after the wait
      last_sum = dot(row, column < cluster.first ? receiver.await(column) : cluster.await(column, turn));
    }

    Row& solved = cluster.solved(strip);
    if (is_general) substitute<true>(diagonal, storage, rest - last_sum, reciprocal.raise, rows, solved);
    else substitute<false>(diagonal, storage, rest - last_sum, 1, rows, solved);
    const Real entry = solved.at[lane()];
    cluster.publish(strip);
    if (cluster.end < strips) handoffs[strip].store({entry});
    if (own < n) *x = entry;
  }
}
