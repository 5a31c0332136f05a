// The QR factorisation of a panel of one slab, which is no wider than tall.
//
// A step needs the products of its column's tail with itself and with each column to its right. They are all summed
// at once: over a warp's lanes, its thread block's warps, and the group's thread blocks. Each warp scales the tail by
// its own largest entry, so that no exchange need come before.
#include "_kernels/deal.cuh"
#include "_kernels/lanes.cuh"
#include "_ops/geqrf/reflector.cuh"

struct QrInRegisters {
  FIELDS_OF(QrInRegisters, a, v, r, above, tau, tau_stride, batch, parts, groups, tile_offset, headroom);

  // Each matrix of `a` and `r` may be so many parts, one below another, which count as members of the batch.
  View part_of(const Views& views, Index matrix) const {
    View part = views.view(matrix / parts);
    part.data += matrix % parts * views.rows * views.row_stride;
    return part;
  }
};

// Lines start at the step's column.
struct Sums {
  alignas(16) int exponent;  // of the tail's scale
  Line products;
  Line heads;  // only the first warp's count
};

using Group = BlockGroup<Sums>;

struct SharedStorage {
  Sums of_warps[2][kWarps];  // two sets in turn, which saves a barrier a step
  Sums of_block[kWarps];     // each warp's own copy
  Line weights[kWarps];
  Group::Inbox inbox;
};

// A lane's column of the total of several `Sums`.
struct Total {
  int exponent;
  Real product, head;

  // Of up to kMost, or else of up to 32.
  template <int kMost = 0> static Total of(const Sums* all, int count) {
    constexpr int kAtOnce = kMost ? kMost : 8;
    const int column = lane() % kSlab, powers = column ? 1 : 2;  // the tail is both factors of the first
    Total total{kLeastExponent, 0, all[0].heads.at[column]};
    if constexpr (kMost && kMost <= 4) {
      UNROLLED for (int i = 0; i < kMost; ++i) total.exponent = max(total.exponent, all[min(i, count - 1)].exponent);
    } else {
      total.exponent = largest_in_warp(lane() < count ? all[lane()].exponent : kLeastExponent);
    }
#pragma unroll 1
    for (int first = 0; first < (kMost ? 1 : count); first += kAtOnce)
      UNROLLED for (int i = 0; i < kAtOnce; ++i) {
        const Sums& sums = all[first + i];
        const bool exists = first + i < count;
        const Real share = power_of_two_or_zero(powers * ((exists ? sums.exponent : total.exponent) - total.exponent));
        total.product = fma(exists ? sums.products.at[column] : 0, share, total.product);
      }
    return total;
  }

  // By a whole warp.
  void write(Sums& to) const {
    if (lane() < kSlab) to.products.at[lane()] = product, to.heads.at[lane()] = head;
    if (lane() == 0) to.exponent = exponent;
  }
};

class Factorisation : Deal {
 public:
  Factorisation(const QrInRegisters& panel, SharedStorage& shared, Group& group, Index matrix)
      : Deal(group.rank), panel(panel), shared(shared), group(group), matrix(matrix),
        tile(at_offset<Real>(shared, panel.tile_offset), block_rows()) {}

  void run() {
    const View a = own_rows_of(panel.part_of(panel.a, matrix));
    if (a.rows) tile.start_load(a);
    if (!panel.above.is_empty()) move_what_is_above();
    cp_async_wait_all(), __syncthreads();
    UNROLLED for (int r = 0; r < kDepth; ++r)
      UNROLLED for (int c = 0; c < kSlab; ++c)
        rows[r].at[c] = row_in_block(r) < a.rows && c < a.columns ? tile.at(row_in_block(r), c) : 0;
    headroom = has_huge_entries() ? panel.headroom : 0;
    take_steps<kSlab, kSlab / 2>(), take_steps<kSlab / 2, kSlab / 4>(), take_steps<kSlab / 4, 0>();
    __syncthreads();
    store();
  }

 private:
  const QrInRegisters& panel;
  SharedStorage& shared;
  Group& group;
  const Index matrix;
  const Tile tile;
  const int columns = panel.a.columns;
  int step = 0, headroom;
  Real tau = 0;  // of the step that has this lane's number
  Line rows[kDepth];

  View own_rows_of(View whole) const {
    whole.data = whole.address(top, 0), whole.rows = max(0, min(block_rows(), whole.rows - top));
    return whole;
  }

  // Only then is the tail's norm kept under 1, so that a product overflows no sooner than a column's norm. On tiny
  // entries that would cost digits.
  bool has_huge_entries() const {
    Real largest = 0;
    UNROLLED for (const Line& row : rows)
      UNROLLED for (const Real entry : row.at) largest = fmax(largest, fabs(entry));
    return any_lane(exponent_of(largest) > kBias - 24);
  }

  template <int kLive, int kLeft> void take_steps() {
#pragma unroll 1
    for (; columns - step > kLeft; ++step) {
      Real v[kDepth];
      UNROLLED for (int r = 0; r < kDepth; ++r) v[r] = row_of(r) > step ? rows[r].at[0] : 0;
      const Total total = summed<kLive>(v);
      const Reflector reflector(from_lane(0, total.head), from_lane(0, total.product), total.exponent);
      if (lane() < kLive) shared.weights[warp].at[lane()] = reflector.weight(total.head, total.product);
      __syncwarp();
      const Vector<kLive> weights = reinterpret_cast<const Vector<kLive>&>(shared.weights[warp]);
      reflector.normalise(v);
      UNROLLED for (int r = 0; r < kDepth; ++r) {
        const bool is_head = row_of(r) == step;
        tile.at(row_in_block(r), step) = is_head ? reflector.beta : row_of(r) > step ? v[r] : rows[r].at[0];
        const Real factor = is_head ? 1 : row_of(r) > step ? v[r] : 0;
        UNROLLED for (int c = 1; c < kLive; ++c) rows[r].at[c - 1] = fma(-factor, weights.at[c], rows[r].at[c]);
      }
      if (lane() == step) tau = reflector.tau;
    }
  }

  template <int kLive> Total summed(const Real (&tail)[kDepth]) {
    Real largest = 0;
    UNROLLED for (const Real entry : tail) largest = fmax(largest, fabs(entry));
    const int exponent = largest_in_warp(scaling_exponent(largest)) + headroom;
    Vector<kLive> products{};
    UNROLLED for (int r = 0; r < kDepth; ++r) {
      const Real scaled = scaled_by(tail[r], -exponent);
      UNROLLED for (int c = 0; c < kLive; ++c) products.at[c] = fma(scaled, c ? rows[r].at[c] : scaled, products.at[c]);
    }
    Sums *of_warps = shared.of_warps[step % 2], &own = of_warps[warp];
    if (row_of(0) == step)
      reinterpret_cast<Vector<kLive>&>(own.heads) = reinterpret_cast<const Vector<kLive>&>(rows[0]);
    const Real product = column_sums(products);
    if (lane() % (kWarp / kLive) == 0) own.products.at[lane() / (kWarp / kLive)] = product;
    if (lane() == 0) own.exponent = exponent;
    __syncthreads();
    const Total total = Total::of<kWarps>(of_warps, kWarps == 1 ? 1 : warps);
    if constexpr (kLink == kAlone) return total;

    Sums& of_block = shared.of_block[warp];
    total.write(of_block);
    __syncwarp();
    constexpr int kBeforeHeads = sizeof(Sums) - sizeof(Line), kLiveBytes = kLive * sizeof(Real);
    constexpr int kBytes = kBeforeHeads - sizeof(Line) + kLiveBytes;
    const Sums* of_blocks = group.all_gather<kBytes, kBeforeHeads + kLiveBytes>(of_block);
    if constexpr (kLink == kCluster) return Total::of<16>(of_blocks, group.size);

    // There can be many, so the warps share them.
    const int each = divide_up(group.size, warps), first = min(warp * each, group.size - 1);
    Total::of(of_blocks + first, min(each, group.size - warp * each)).write(of_block);
    __syncthreads();
    return Total::of<kWarps>(shared.of_block, warps);
  }

  // Those entries of R make room for the zeros that a wider block of reflectors has there.
  void move_what_is_above() const {
    const View above = panel.above.view(matrix), r = panel.r.view(matrix);
#pragma unroll 1
    for (int row = group.rank * blockDim.x + threadIdx.x; row < above.rows; row += group.size * blockDim.x) {
      Real *from = above.address(row, 0), *to = r.address(row - above.rows, 0);
      Line line;
      UNROLLED for (int c = 0; c < kSlab; ++c) line.at[c] = c < columns ? from[c * above.column_stride] : 0;
      UNROLLED for (int c = 0; c < kSlab; ++c, from += above.column_stride, to += r.column_stride)
        if (c < columns) *to = line.at[c], *from = 0;
    }
  }

  // With an `r`, the reflectors are written out with their ones and zeros. Otherwise both are packed, as in LAPACK.
  void store() const {
    const bool is_packed = panel.r.is_empty();
    if (const View v = own_rows_of(panel.v.view(matrix)); v.rows)
      Tile::store(v, [&](int row, int column) {
        return is_packed || top + row > column ? tile.at(row, column) : Real(row == column);
      });
    if (group.rank > 0) return;
    if (int(threadIdx.x) < columns) panel.tau[matrix * panel.tau_stride + threadIdx.x] = tau;
    if (!is_packed)
      Tile::store(panel.part_of(panel.r, matrix), [&](int row, int column) {
        return row <= column ? tile.at(row, column) : 0;
      });
  }
};

extern "C" __global__ void __launch_bounds__(kWarps * kWarp, kWarpsOnAnSm / kWarps)
qr_in_registers(const __grid_constant__ QrInRegisters panel) {
  SharedStorage& shared = shared_memory<SharedStorage>();
  Group group(panel.groups, shared.inbox);
  for_each_matrix(group, panel.batch, [&](Index matrix) { Factorisation(panel, shared, group, matrix).run(); });
}
