// Bulge chasing, from a block tridiagonal matrix to a tridiagonal one; or with SINGULAR, from lower block bidiagonal to
// lower bidiagonal. Each sweep clears a column with one reflector, and chases the bulge down the band.
//
// The band never leaves the registers. A warp keeps one position: a diagonal block and the block to its left, a row to a
// lane. Both slide down the diagonal by one entry a sweep. Entries move one register to the left, and the lane whose
// row leaves takes the row that enters. So only reflectors pass to the next warp, and single rows to the one before.
#include "_kernels/lanes.cuh"
#include "_kernels/packet.cuh"
#include "_ops/band/layout.cuh"
#include "_ops/geqrf/reflector.cuh"

constexpr bool kSingular = SINGULAR;
constexpr int kLast = kBand - 1;

// Between a position and the next. Each letter is answered before it is written again; a row only a sweep later.
struct Mailbox {
  Letter<Real> reflector[kBand], rows[2][kBand], corner, padding;
};

struct Chase {
  // `blocks` thread blocks share a matrix. `triangles` has the blocks that were factored, by side, matrix and position.
  FIELDS_OF(Chase, a, triangles, d, e, reflectors, mailboxes, batch, blocks);
};

struct Scratch {
  Line incoming, own, weights, entering, leaving[2];
  Mailbox below;
};

inline Real dot(const Line& x, const Line& y) {
  Real sums[4] = {};
  UNROLLED for (int k = 0; k < kBand; ++k) sums[k % 4] = fma(x.at[k], y.at[k], sums[k % 4]);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// A lane's share of a reflector. The identity's first entry is 0, and any other's is 1.
struct Spread {
  Real entry, tau, beta;
  bool is_first;

  // From the entries as they were rounded. Each row meets n / 2 reflectors, so each must be as orthogonal as it can be.
  void find_tau(int first_lane) {
    const Real squares = sum_over_lanes(kWarp, is_first ? 0 : entry * entry), half = estimate_reciprocal(1 + squares);
    tau = 2 * from_lane(first_lane, entry) * fma(fma(-squares, half, 1 - half), half, half);
  }
};

class Position {
 public:
  Position(const Chase& chase, Index matrix, int position, Scratch& scratch, Mailbox* above, Mailbox* below)
      : chase(chase), matrix(matrix), position(position), scratch(scratch), above(above), below(below) {}

  void run() {
    load();
#pragma unroll 1
    for (sweep = 0; sweep < sweeps; ++sweep) {
      row = (lane() - sweep) & kLast;
      Spread reflector = clear_column();
      finish(reflector, 0);
      scratch.own.at[row] = reflector.entry;
      reflect_rows_and_slide(off, reflector, scratch.leaving[0]);
      take_entering_row();
      const Real corner = kSingular ? clear_row(reflector.tau) : reflect_both_sides(reflector);
      if (position) above->rows[sweep % 2][lane()].post(lane() < kLast ? scratch.leaving[0].at[lane()] : corner, sweep);
      if (position == 0 && lane() == 0) {
        chase.d[matrix * sweeps + sweep] = corner;
        if (sweep) chase.e[matrix * sweeps + sweep - 1] = reflector.beta;
      }
      __syncwarp();
    }
  }

 private:
  const Chase& chase;
  const Index matrix;
  const int position, sweeps = chase.reflectors.sweeps(position);
  Scratch& scratch;
  Mailbox *const above, *const below;
  int sweep, row;  // this lane's, within the blocks
  Line off, on;    // the diagonal. With SINGULAR `on` is transposed, which makes its step the same as the other's

  // The next position has run out of rows kBand sweeps before this one.
  bool has_below(int sweep) const { return sweep < sweeps - kBand; }

  static Line own_row(const View& block) {
    const Range counted = block.columns_in(lane());
    Line line;
    UNROLLED for (int k = 0; k < kBand; ++k) line.at[k] = counted.has(k) ? *block.address(lane(), k) : 0;
    return line;
  }

  void load() {
    const int positions = chase.reflectors.positions, top = position * kBand;
    const bool is_factored = position < positions - 1;
    const auto triangle = [&](int side) {
      return chase.triangles.view((side * chase.batch + matrix) * positions + position);
    };
    const View a = chase.a.view(matrix), diagonal = a.from(top, top);
    off = position ? own_row(is_factored ? triangle(0) : a.from(top, top - kBand)) : Line{};
    on = own_row(kSingular && is_factored ? triangle(1) : diagonal.transposed());
    if constexpr (!kSingular) {
      const Line lower = own_row(diagonal);
      UNROLLED for (int k = 0; k < kBand; ++k) on.at[k] = k < lane() ? lower.at[k] : on.at[k];
    }
  }

  // For a column of which each lane has an entry.
  Spread reflector_for(Real entry) const {
    Real tail[] = {row ? entry : 0};
    const int exponent = largest_in_warp(scaling_exponent(tail[0]));
    const Real scaled = scaled_by(tail[0], -exponent);
    const Reflector reflector(from_lane(sweep & kLast, entry), sum_over_lanes(kWarp, scaled * scaled), exponent);
    reflector.normalise(tail);
    return {row ? tail[0] : reflector.tau != 0, 0, reflector.beta, row == 0};
  }

  static void reflect_columns(Line& block, const Line v, Real tau) {
    const Real weight = tau * dot(block, v);
    UNROLLED for (int k = 0; k < kBand; ++k) block.at[k] = fma(-weight, v.at[k], block.at[k]);
  }

  // The first column has been cleared, and the first row leaves. Beyond the bulge, the row that enters is zero.
  void reflect_rows_and_slide(Line& block, const Spread& reflector, Line& leaving) {
    Line products;
    UNROLLED for (int k = 0; k < kBand; ++k) products.at[k] = reflector.entry * block.at[k];
    scratch.weights.at[lane()] = reflector.tau * column_sums(products);
    __syncwarp();
    const Line weights = scratch.weights;
    UNROLLED for (int k = 1; k < kBand; ++k) block.at[k - 1] = fma(-reflector.entry, weights.at[k], block.at[k]);
    if (row == 0) leaving = block, block = {};
    __syncwarp();
  }

  // The first position has only the sweep's own column, which has just left its diagonal block.
  Spread clear_column() {
    if (sweep) {
      const Real corner = has_below(sweep - 1) ? below->corner.await(sweep - 1) : 0;
      if (row == kLast) off.at[kLast] = corner;
    }
    if (position) {
      Spread incoming{above->reflector[lane()].await(sweep), 0, 0, lane() == 0};
      scratch.incoming.at[lane()] = incoming.entry;
      __syncwarp();
      incoming.find_tau(0);
      reflect_columns(off, scratch.incoming, incoming.tau);
    } else {
      off.at[0] = off.at[kLast];
    }
    const Spread reflector = reflector_for(off.at[0]);
    if (position && lane() == 0) above->corner.post(reflector.beta, sweep);
    return reflector;
  }

  // The next position awaits a sweep's last reflector, and finds its tau for itself.
  void finish(Spread& reflector, int side) const {
    if (side == kSingular && has_below(sweep)) below->reflector[row].post(reflector.entry, sweep);
    reflector.find_tau(sweep & kLast);
    if (!chase.reflectors.lines) return;
    chase.reflectors.of(side * chase.batch + matrix, position)[sweep].at[row] = row ? reflector.entry : reflector.tau;
  }

  void take_entering_row() {
    if (sweep == 0) return;
    on.at[kLast] = has_below(sweep - 1) ? below->rows[(sweep - 1) % 2][row].await(sweep - 1) : 0;
    if constexpr (!kSingular) {
      scratch.entering.at[row] = on.at[kLast];
      __syncwarp();
      if (row == kLast) on = scratch.entering;
    }
  }

  // This and the next slide the diagonal block, and return the entry that leaves it.
  Real reflect_both_sides(const Spread& reflector) {
    const Line v = scratch.own;
    const Real product = reflector.tau * dot(on, v), entry = reflector.entry;
    const Real weight = fma(-reflector.tau / 2 * sum_over_lanes(kWarp, entry * product), entry, product);
    scratch.weights.at[row] = weight;
    __syncwarp();
    const Line weights = scratch.weights;
    // Both products are rounded, which keeps the block exactly symmetric.
    const auto updated = [&](int k) {
      return on.at[k] - (fma(entry, weights.at[k], Real(0)) + fma(weight, v.at[k], Real(0)));
    };
    off.at[kLast] = updated(0);
    UNROLLED for (int k = 1; k < kBand; ++k) on.at[k - 1] = updated(k);
    return from_lane(sweep & kLast, off.at[kLast]);
  }

  Real clear_row(Real tau) {
    reflect_columns(on, scratch.own, tau);
    Spread reflector = reflector_for(on.at[0]);
    finish(reflector, 1);
    reflect_rows_and_slide(on, reflector, scratch.leaving[1]);
    off.at[kLast] = scratch.leaving[1].at[(row - 1) & kLast];
    return reflector.beta;
  }
};

extern "C" __global__ void __launch_bounds__(WARPS * kWarp) chase_bulges(const __grid_constant__ Chase chase) {
  Scratch* scratches = &shared_memory<Scratch>();
  static_assert(sizeof(Scratch) == SCRATCH_BYTES);
  const int warp = warp_in_block(), warps = blockDim.x / kWarp, blocks = chase.blocks, rank = blockIdx.x % blocks;
  const int position = rank * warps + warp;
  pdl_wait();
#pragma unroll 1
  for (Index matrix = blockIdx.x / blocks; matrix < chase.batch; matrix += gridDim.x / blocks) {
    Mailbox &near = scratches[warp].below, *far = chase.mailboxes + matrix * blocks + rank;
    for (int i = lane(); i < sizeof near / sizeof(Packet); i += kWarp) reinterpret_cast<Packet*>(&near)[i] = {};
    __syncthreads();
    if (position < chase.reflectors.positions)
      Position(chase, matrix, position, scratches[warp], warp ? &scratches[warp - 1].below : far - 1,
               warp < warps - 1 ? &near : far).run();
    __syncthreads();
  }
}
