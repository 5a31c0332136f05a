// The factor of L L^T + V V^T, or with DOWNDATE of L L^T - V V^T, for V of up to kRank columns.
//
// Step j turns column j of L against the direction of row j of V, which clears that row. A warp takes a strip of 32 rows,
// and a lane keeps its row of V. It applies the steps of the strips above as they are posted, and then makes its own.
// Strips are handed out in order, so a warp only ever waits for one that is already running.
#include "_kernels/exponents.cuh"
#include "_kernels/packet.cuh"
#include "_kernels/tile.cuh"

constexpr int kRank = RANK;
constexpr Real kSign = DOWNDATE ? -1 : 1;

struct CholeskyUpdate {
  // `out` may be `l` itself. `letters` is by matrix, strip, a step's entry, and column.
  FIELDS_OF(CholeskyUpdate, l, v, out, info, work_index, letters, batch);
};

using Row = Real[kRank];

// A rotation, or a hyperbolic one. The row of V follows from the new entry of L, which keeps a downdate stable.
struct alignas(16) Step {
  static constexpr int kEntries = kRank + 2;
  Row sines;
  Real cosine;  // with the old diagonal's sign, so that the new one is positive
  Real share;   // 1 / (1 + |cosine|). It is not positive if the new diagonal is zero, or not finite

  // By a whole warp, for one row. `diagonal` becomes the new one. The chain of these is what all else waits for.
  static Step clearing(const Row& v, Real& diagonal) {
    constexpr Real kMost = kIs<float> ? 0x1p80 : 0x1p800;
    const Real square = square_of(v, diagonal), given = diagonal;
    Step step = in_range(v, diagonal, square);
    if (__builtin_expect(!(1 / kMost < square && square < kMost), false)) step = scaled(v, diagonal = given);
    return step;
  }

  void apply(Real& entry, Row& v) const {
    Real sums[2] = {};
    UNROLLED for (int r = 0; r < kRank; ++r) sums[r % 2] = fma(v[r], sines[r], sums[r % 2]);
    const Real old = entry * copysign(Real(1), cosine);
    entry = fma(cosine, entry, kSign * (sums[0] + sums[1]));
    const Real weight = fma(entry, fabs(share), old * fabs(share));
    UNROLLED for (int r = 0; r < kRank; ++r) v[r] = fma(-weight, sines[r], v[r]);
  }

  Real& entry(int index) { return reinterpret_cast<Real*>(this)[index]; }

 private:
  static Real square_of(const Row& v, Real diagonal) {
    Real sums[2] = {};
    UNROLLED for (int r = 0; r < kRank; ++r) sums[r % 2] = fma(v[r], v[r], sums[r % 2]);
    return fma(diagonal, diagonal, kSign * (sums[0] + sums[1]));
  }

  static Step in_range(const Row& v, Real& diagonal, Real square) {
    const Real estimate = reciprocal_root(square), root = root_from_reciprocal(square, estimate);
    const Real reciprocal = fma(fma(-root, estimate, 1), estimate, estimate);
    Step step;
    UNROLLED for (int r = 0; r < kRank; ++r) step.sines[r] = v[r] * reciprocal;
    step.cosine = root == fabs(diagonal) ? copysign(Real(1), diagonal) : diagonal * reciprocal;
    step.share = root * estimate_reciprocal(root + fabs(diagonal));
    diagonal = root;
    return step;
  }

  static Step scaled(const Row& v, Real& diagonal) {
    Real largest = fabs(diagonal);
    UNROLLED for (const Real entry : v) largest = fmax(largest, fabs(entry));
    const int exponent = scaling_exponent(largest);
    Row own;
    UNROLLED for (int r = 0; r < kRank; ++r) own[r] = scaled_by(v[r], -exponent);
    diagonal = scaled_by(diagonal, -exponent);
    const Real square = square_of(own, diagonal);
    if (diagonal == 0 && square == 0) return {{}, 1, -1};  // it stays zero, since further columns of V may yet fill it
    Step step = in_range(own, diagonal, square);
    diagonal = scaled_by(diagonal, exponent);
    if (!is_finite(diagonal)) step.share = not_a_number();
    return step;
  }
};

struct SharedStorage {
  Step steps[kWarp];
  Real tiles[2][kWarp * (kWarp + 1)];
};
static_assert(sizeof(SharedStorage) == SHARED_BYTES);

class Strip {
 public:
  Strip(const CholeskyUpdate& problem, Index matrix, int strip) : problem(problem), matrix(matrix), strip(strip) {}

  void run() {
    tile(0).start_load(part_of(problem.l, 0));
    const View given = problem.v.view(matrix, strip * kWarp);
    UNROLLED for (int r = 0; r < kRank; ++r) v[r] = lane() < given.rows && r < given.columns ? *given.address(lane(), r) : 0;
#pragma unroll 1
    for (int column = 0; column < strip; ++column) {
      cp_async_wait_all(), __syncwarp();
      if (column) store(column - 1), __syncwarp();
      tile(column + 1).start_load(part_of(problem.l, column + 1));
      follow(column);
    }
    cp_async_wait_all(), __syncwarp();
    lead();
    if (strip) store(strip - 1);
    View rest = problem.out.view(matrix, strip * kWarp).from(0, strip * kWarp);
    rest.rows = min(rest.rows, kWarp);
    Tile::store(rest, [&](int row, int column) { return column <= row ? tile(strip).at(row, column) : 0; });
    if (strip == strips - 1 && lane() == 0) problem.info[matrix] = failure;
  }

 private:
  const CholeskyUpdate& problem;
  const Index matrix;
  const int strip, strips = divide_up(problem.l.rows, kWarp);
  SharedStorage& shared = shared_memory<SharedStorage>();
  Row v;
  int failure = 0;  // the last strip sees every step

  Tile tile(int column) const { return {shared.tiles[column % 2], kWarp}; }

  View part_of(const Views& factors, int column) const {
    View part = factors.view(matrix, strip * kWarp).from(0, column * kWarp);
    part.rows = min(part.rows, kWarp), part.columns = min(part.columns, kWarp);
    return part;
  }

  void store(int column) const {
    Tile::store(part_of(problem.out, column), [&](int row, int own) { return tile(column).at(row, own); });
  }

  Letter<Real>& letter(int of_strip, int entry, int column) const {
    return problem.letters[((matrix * (strips - 1) + of_strip) * Step::kEntries + entry) * kWarp + column];
  }

  void note_failures(int column, bool has_failed) {
    const int first = __ffs(__ballot_sync(kAllLanes, has_failed));
    if (first && !failure) failure = column * kWarp + first;
  }

  // A lane looks for one step. All that have come are applied before it looks again.
  void follow(int column) {
    Real* entries = &tile(column).at(lane(), 0);
    Step own;
#pragma unroll 1
    for (int done = 0; done < kWarp;) {
      bool has_come = true;
      UNROLLED for (int i = 0; i < Step::kEntries; ++i) has_come &= letter(column, i, lane()).read(own.entry(i), 0);
      const int missing = __ffs(__ballot_sync(kAllLanes, !has_come)), come = missing ? missing - 1 : kWarp;
      shared.steps[lane()] = own;
      __syncwarp();
#pragma unroll 4
      for (; done < come; ++done) Step(shared.steps[done]).apply(entries[done * tile(column).pitch], v);
      __syncwarp();
      if (come < kWarp && strip > column + 1) __nanosleep(1000);  // which leaves L2 to the strip that is next
    }
    note_failures(column, !(own.share > 0));
  }

  // Every lane works out each step for itself.
  void lead() {
    const int count = part_of(problem.l, strip).rows, pitch = tile(strip).pitch;
    Real* entries = &tile(strip).at(lane(), 0);
    const Real own_diagonal = entries[lane() * pitch];
    Letter<Real>* own_letters = &letter(strip, lane(), 0);
    const bool posts = strip < strips - 1 && lane() < Step::kEntries;
    bool has_failed = false;
#pragma unroll 2
    for (int k = 0; k < count; ++k) {
      Real entry = entries[k * pitch], diagonal = from_lane(k, own_diagonal);
      Row row;
      UNROLLED for (int r = 0; r < kRank; ++r) row[r] = from_lane(k, v[r]);
      Step step = Step::clearing(row, diagonal);
      step.apply(entry, v);
      entries[k * pitch] = lane() == k ? diagonal : entry;
      has_failed |= lane() == k && !(step.share > 0);
      Real own = step.share;
      UNROLLED for (int i = 0; i < Step::kEntries - 1; ++i) own = lane() == i ? step.entry(i) : own;
      if (posts) own_letters[k].post(own, 0);
    }
    __syncwarp();
    note_failures(strip, has_failed);
  }
};

extern "C" __global__ void __launch_bounds__(kWarp) cholesky_update(const __grid_constant__ CholeskyUpdate problem) {
  pdl_wait();
  const unsigned batch = problem.batch;
  const unsigned task = problem.l.rows <= kWarp ? blockIdx.x : uniform(lane() ? 0 : atomicAdd(problem.work_index, 1));
  Strip(problem, task % batch, task / batch).run();
}
