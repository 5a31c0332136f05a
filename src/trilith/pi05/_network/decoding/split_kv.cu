// Attention from a few rows to one head's cache, split over the keys as in flash-decoding, but in one launch.
//
// A cluster has 16 rows. Its thread blocks take the keys in turn, 16 for each slot, and hold them in registers before
// earlier work has ended. Each then merges 32 channels, through distributed shared memory.
#include "_kernels/fragment.cuh"
#include "_kernels/lanes.cuh"
#include "_kernels/view.cuh"

using Entry = ENTRY;

constexpr int kRanks = 8, kWarps = kRanks, kSlots = SLOTS;
constexpr int kHeadSize = kWarps * kWarp;
constexpr float kToBase2 = 1.4426950408889634f / 16;  // with the head size's root
constexpr float kLowest = -3.4028234663852886e38f;    // finite, so that a slot without keys gets no NaN

// A lane's share of two products' depth. Queries and keys need only agree on the order of their channels.
using Chunk = Run<unsigned, 4>;

union Head {
  Chunk chunks[kWarps][4];
  Run<unsigned, 2> fours[kWarps][8];  // of channels
};

struct SplitKv { FIELDS_OF(SplitKv, q, keys, values, valid, out, out_scale, rows, fresh_keys); };

// For a fragment's two rows: the largest logit, and relative to that the total weight.
struct alignas(16) Softmax {
  float largest[2], total[2];
};

// One thread block's sums for another's channels. A lane has eight neighbours in each of two rows.
struct Part {
  Vector<4> sums[2][2][kWarp];
  Softmax softmax[kWarp / 4];
};

// A product's left operand, in the order of its registers: by half of the depth, and then by row.
struct alignas(16) Left {
  unsigned pairs[2][2];

  void multiply_add(float& c0, float& c1, float& c2, float& c3, const unsigned (&right)[2]) const {
    mma<Entry>(c0, c1, c2, c3, {pairs[0][0], pairs[1][0]}, {pairs[0][1], pairs[1][1]}, right);
  }
};

struct SharedStorage {
  Left q[kWarps][2][kWarp], weights[kSlots][kWarp];
  Softmax softmax[kSlots][kWarp];
  Part parts[kRanks];
  Mbarrier has_parts;
};
static_assert(sizeof(SharedStorage) == SHARED_BYTES);

// Brings several softmaxes to their largest logit. Calls `add(index, factors)` for each, and returns the joint one.
template <int kCount, class Get, class Add> Softmax merged(Get get, Add add) {
  Softmax all = {{kLowest, kLowest}, {0, 0}};
  UNROLLED for (int i = 0; i < kCount; ++i)
    UNROLLED for (int r = 0; r < 2; ++r) all.largest[r] = fmaxf(all.largest[r], get(i).largest[r]);
  UNROLLED for (int i = 0; i < kCount; ++i) {
    const Softmax one = get(i);
    float fading[2];
    UNROLLED for (int r = 0; r < 2; ++r) {
      fading[r] = exp2f(one.largest[r] - all.largest[r]);
      all.total[r] = fma(one.total[r], fading[r], all.total[r]);
    }
    add(i, fading);
  }
  return all;
}

// A warp has the keys of one slot, and 32 channels of all slots' values.
class Warp {
 public:
  Warp(const SplitKv& problem, SharedStorage& shared)
      : problem(problem), shared(shared), valid(*problem.valid), fresh(min(valid, int(problem.fresh_keys))) {}

  // What lies past the valid keys may be NaN, so it is not read.
  void load_older_keys() { load_cache<kSlots>({fresh, valid}); }

  void load_the_rest() {
    Chunk q[2];
    UNROLLED for (int r = 0; r < 2; ++r)
      q[r] = problem.q[min(row_of(r), int(problem.rows) - 1)].chunks[warp][lane() % 4];
    load_cache<1>({0, fresh});
    UNROLLED for (int i = 0; i < 4; i += 2)
      shared.q[warp][i / 2][lane()] = {q[0].at[i], q[1].at[i], q[0].at[i + 1], q[1].at[i + 1]};
  }

  void share_weights() const {
    if (warp >= kSlots) return;
    const auto counts = [&](int c) { return first_key(warp) + fragment_column(c) < valid; };
    Fragment weights = logits();
    Softmax softmax;
    Left left;
    UNROLLED for (int r = 0; r < 2; ++r) {
      float (&row)[4] = weights.at[r], largest = kLowest;
      UNROLLED for (int c = 0; c < 4; ++c) row[c] *= kToBase2, largest = fmaxf(largest, counts(c) ? row[c] : kLowest);
      largest = softmax.largest[r] = largest_over_lanes(4, largest);
      UNROLLED for (int c = 0; c < 4; ++c) row[c] = counts(c) ? exp2f(row[c] - largest) : 0;
      softmax.total[r] = sum_over_lanes(4, row[0] + row[1] + (row[2] + row[3]));
      UNROLLED for (int i = 0; i < 2; ++i)
        narrow(reinterpret_cast<Run<Entry, 2>&>(left.pairs[i][r]), row[2 * i], row[2 * i + 1]);
    }
    shared.weights[warp][lane()] = left, shared.softmax[warp][lane()] = softmax;
  }

  // To the thread block whose rank is this warp's number.
  void send_part() const {
    Vector<4> sums[2][2] = {};
    const auto softmax_of = [&](int slot) { return shared.softmax[slot][lane()]; };
    const Softmax softmax = merged<kSlots>(softmax_of, [&](int slot, auto& fading) {
      const Left weights = shared.weights[slot][lane()];
      UNROLLED for (int channel = 0; channel < 4; ++channel) {
        float terms[2][2] = {};
        weights.multiply_add(terms[0][0], terms[0][1], terms[1][0], terms[1][1], values[slot][channel]);
        UNROLLED for (int i = 0; i < 4; ++i) {
          float& sum = sums[i / 2][i % 2].at[channel];
          sum = fma(terms[i / 2][i % 2], fading[i / 2], sum);
        }
      }
    });
    Part& part = shared.parts[rank];
    UNROLLED for (int i = 0; i < 4; ++i) send(part.sums[i / 2][i % 2][lane()], sums[i / 2][i % 2]);
    if (lane() % 4 == 0) send(part.softmax[lane() / 4], softmax);
  }

  // Four warps each take one of a lane's four runs.
  void merge(float factor) const {
    if (warp >= 4) return;
    const int r = warp / 2, half = warp % 2;
    shared.has_parts.wait_for_cluster(0);
    Vector<4> sums = {};
    const auto softmax_of = [&](int from) { return shared.parts[from].softmax[lane() / 4]; };
    const Softmax softmax = merged<kRanks>(softmax_of, [&](int from, auto& fading) {
      const Vector<4> terms = shared.parts[from].sums[r][half][lane()];
      UNROLLED for (int c = 0; c < 4; ++c) sums.at[c] = fma(terms.at[c], r ? fading[1] : fading[0], sums.at[c]);
    });
    const float scale = quotient(factor, r ? softmax.total[1] : softmax.total[0]);
    Run<Run<OUT_ENTRY, 2>, 2> pairs;
    UNROLLED for (int i = 0; i < 2; ++i) narrow(pairs.at[i], sums.at[2 * i] * scale, sums.at[2 * i + 1] * scale);
    OUT_ENTRY* to = problem.out + row_of(r) * kHeadSize + rank * kWarp + lane() % 4 * 8 + half * 4;
    if (row_of(r) < problem.rows) *aligned_as<decltype(pairs)>(to) = pairs;
  }

 private:
  const SplitKv& problem;
  SharedStorage& shared;
  const int valid, fresh, warp = warp_in_block(), rank = blockIdx.x % kRanks;
  Chunk keys[kWarps][2] = {};
  unsigned values[kSlots][4][2] = {};  // by which of a lane's four channels, and half of the keys

  int first_key(int slot) const { return (slot * kRanks + rank) * kBlock; }
  int row_of(int r) const { return blockIdx.x / kRanks * kBlock + fragment_row(r); }

  template <int kFirstSlots> void load_cache(Range wanted) {
    UNROLLED for (int r = 0; r < 2; ++r)
      if (const int key = first_key(warp) + fragment_row(r); warp < kFirstSlots && wanted.has(key))
        UNROLLED for (int i = 0; i < kWarps; ++i) keys[i][r] = problem.keys[key].chunks[i][lane() % 4];
    UNROLLED for (int slot = 0; slot < kFirstSlots; ++slot) load_values(slot, wanted);
  }

  // A product wants two keys in a word, where memory has two channels.
  void load_values(int slot, Range wanted) {
    Run<unsigned, 2> fours[4] = {};
    UNROLLED for (int c = 0; c < 4; ++c)
      if (const int key = first_key(slot) + fragment_column(c); wanted.has(key))
        fours[c] = problem.values[key].fours[warp][lane() / 4];
    UNROLLED for (int channel = 0; channel < 4; ++channel)
      UNROLLED for (int half = 0; half < 2; ++half) {
        const unsigned even = fours[2 * half].at[channel / 2], odd = fours[2 * half + 1].at[channel / 2];
        values[slot][channel][half] |= __byte_perm(even, odd, channel % 2 ? 0x7632 : 0x5410);
      }
  }

  Fragment logits() const {
    Fragment sums[2] = {};
    UNROLLED for (int i = 0; i < kWarps; ++i)
      UNROLLED for (int half = 0; half < 2; ++half) {
        const Left q = shared.q[i][half][lane()];
        auto& s = sums[half].at;
        UNROLLED for (int r = 0; r < 2; ++r) {
          const unsigned* pairs = keys[i][r].at + 2 * half;
          q.multiply_add(s[0][2 * r], s[0][2 * r + 1], s[1][2 * r], s[1][2 * r + 1], {pairs[0], pairs[1]});
        }
      }
    sums[0] += sums[1];
    return sums[0];
  }

  template <class Payload> void send(Payload& to, const Payload& payload) const {
    shared.has_parts.st_async(warp, reinterpret_cast<uint4*>(&to), reinterpret_cast<const uint4&>(payload));
  }
};

extern "C" __global__ void __launch_bounds__(kWarps * kWarp, 1) split_kv(const __grid_constant__ SplitKv problem) {
  SharedStorage& shared = shared_memory<SharedStorage>();
  pdl_launch_dependents();
  if (threadIdx.x == 0) shared.has_parts.init(1), shared.has_parts.arrive_expect_tx(sizeof shared.parts);
  Warp warp(problem, shared);
  const float factor = problem.out_scale ? 1 / *problem.out_scale : 1;
  warp.load_older_keys();
  cluster_sync();
  pdl_wait();

  warp.load_the_rest(), __syncthreads();
  warp.share_weights(), __syncthreads();
  warp.send_part();
  warp.merge(factor);
}
