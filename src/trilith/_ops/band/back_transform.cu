// Multiplies row-major vectors, in place, by the product of the chase's reflectors.
//
// All of one position's reflectors may come before the next position's. From the last sweep to the first, their rows
// slide up by one. So a thread keeps those rows of its columns in registers, and loads and stores one for each reflector.
// A thread block's warps share its columns and take the positions in turn, each close behind the one before.
#include "_ops/band/layout.cuh"

constexpr int kColumns = COLUMNS, kWarps = WARPS;  // of a thread; at most

struct BackTransform {
  FIELDS_OF(BackTransform, vectors, reflectors, strips);
};

// kBand sweeps, and the rows that enter for them.
struct Stage {
  Line reflectors[kBand];
  Real rows[kBand][kColumns][kWarp];
};

struct alignas(16) SharedStorage {
  int progress[kWarp];  // of each warp. It only ever rises

  Stage& stage(int warp) { return reinterpret_cast<Stage*>(this + 1)[warp]; }
};

class Pass {
 public:
  Pass(const View& strip, Stage& stage) : strip(strip), stage(stage) {}

  void apply(const Line* reflectors, int top) {
    const int count = min(kBand, strip.rows - top);
    for (int word = lane(); word < count * kBand / kWordEntries; word += kWarp)
      cp_async(reinterpret_cast<Word*>(stage.reflectors) + word, reinterpret_cast<const Word*>(reflectors) + word);
    const Real* entry = strip.data + top * strip.row_stride + lane();
#pragma unroll 8
    for (int row = 0; row < count; ++row, entry += strip.row_stride)
      UNROLLED for (int c = 0; c < kColumns; ++c) cp_async_or_zero(&stage.rows[row][c][lane()], entry + c * kWarp, has(c));
    cp_async_wait_all(), __syncwarp();

    Real* leaving = strip.data + (top + count + kKept - 1) * strip.row_stride + lane();
#pragma unroll 2
    for (int row = count - 1; row >= 0; --row, leaving -= strip.row_stride) {
      const Line v = stage.reflectors[row];
      UNROLLED for (int c = 0; c < kColumns; ++c) {
        const Real left = reflect(kept[c], stage.rows[row][c][lane()], v);
        if (has(c) && top + row + kKept < strip.rows) leaving[c * kWarp] = left;
      }
    }
  }

  void finish(int top) const {
    UNROLLED for (int c = 0; c < kColumns; ++c)
      UNROLLED for (int k = 0; k < kKept; ++k)
        if (has(c) && top + k < strip.rows) strip.data[(top + k) * strip.row_stride + c * kWarp + lane()] = kept[c][k];
  }

 private:
  static constexpr int kKept = kBand - 1, kSums = 4 / kColumns;
  const View& strip;
  Stage& stage;
  Real kept[kColumns][kKept] = {};

  bool has(int c) const { return c * kWarp + lane() < strip.columns; }

  // Returns the last row's entry, which no later reflector of this position touches.
  static Real reflect(Real (&rows)[kKept], Real entering, const Line& v) {
    Real sums[kSums] = {entering};
    UNROLLED for (int k = 1; k < kBand; ++k) sums[k % kSums] = fma(v.at[k], rows[k - 1], sums[k % kSums]);
    UNROLLED for (int half = kSums / 2; half; half /= 2)
      UNROLLED for (int i = 0; i < half; ++i) sums[i] += sums[half + i];
    const Real weight = v.at[0] * sums[0], left = fma(-weight, v.at[kKept], rows[kKept - 1]);
    UNROLLED for (int k = kKept - 1; k > 0; --k) rows[k] = fma(-weight, v.at[k], rows[k - 1]);
    rows[0] = entering - weight;
    return left;
  }
};

extern "C" __global__ void __launch_bounds__(kWarps * kWarp)
back_transform(const __grid_constant__ BackTransform problem) {
  SharedStorage& shared = shared_memory<SharedStorage>();
  const unsigned strips = problem.strips, matrix = blockIdx.x / strips;
  const int warp = warp_in_block(), warps = blockDim.x / kWarp, positions = problem.reflectors.positions;
  const View strip = problem.vectors.view(matrix).from(0, blockIdx.x % strips * kColumns * kWarp);
  if (warp == 0) shared.progress[lane()] = 0;
  __syncthreads();
  pdl_wait();

  // A block of rows is ready for the next position once the block above it has been through this one.
  const auto mark = [&](int position, int block) { return position * positions + positions - block; };
#pragma unroll 1
  for (int position = warp; position < positions; position += warps) {
    Pass pass(strip, shared.stage(warp));
#pragma unroll 1
    for (int block = positions - 1; block >= position; --block) {
      while (position && load_relaxed(&shared.progress[(warp + warps - 1) % warps]) < mark(position - 1, block - 1))
        __nanosleep(64);
      __threadfence_block();
      pass.apply(problem.reflectors.of(matrix, position) + (block - position) * kBand, block * kBand);
      if (block == position) pass.finish(block * kBand);
      __threadfence_block(), __syncwarp();
      if (lane() == 0) store_relaxed(&shared.progress[warp], mark(position, block));
    }
  }
}
