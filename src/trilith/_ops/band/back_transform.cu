// Multiplies row-major vectors, in place, by the product of the chase's reflectors.
//
// All of one position's reflectors may come before the next position's. From the last sweep to the first, their rows
// slide up by one. So a thread keeps those rows of its column in registers, and loads and stores one for each reflector.
// A thread block's warps share its columns and take the positions in turn, each close behind the one before.
#include "_ops/band/layout.cuh"

struct BackTransform {
  FIELDS_OF(BackTransform, vectors, reflectors, strips);
};

// kBand sweeps, and the rows that enter for them.
struct Stage {
  Line reflectors[kBand];
  Real rows[kBand][kWarp];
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
      cp_async_or_zero(&stage.rows[row][lane()], entry, exists);
    cp_async_wait_all(), __syncwarp();

    Real* leaving = strip.data + (top + count + kKept - 1) * strip.row_stride + lane();
    const int whole = exists ? strip.rows - top - kKept : 0;  // the reflectors that end within the matrix
#pragma unroll 4
    for (int row = count - 1; row >= 0; --row, leaving -= strip.row_stride) {
      const Real left = reflect(stage.rows[row][lane()], stage.reflectors[row]);
      if (row < whole) *leaving = left;
    }
  }

  void finish(int top) const {
    Real* entry = strip.data + top * strip.row_stride + lane();
    UNROLLED for (int k = 0; k < kKept; ++k, entry += strip.row_stride)
      if (exists && top + k < strip.rows) *entry = kept[k];
  }

 private:
  static constexpr int kKept = kBand - 1;
  const View& strip;
  Stage& stage;
  const bool exists = lane() < strip.columns;
  Real kept[kKept] = {};

  // Returns the last row's entry, which no later reflector of this position touches.
  Real reflect(Real entering, const Line v) {
    Real sums[2] = {};
    UNROLLED for (int k = kKept; k > 0; --k) sums[k % 2] = fma(v.at[k], kept[k - 1], sums[k % 2]);
    const Real weight = v.at[0] * (sums[0] + sums[1] + entering), left = fma(-weight, v.at[kKept], kept[kKept - 1]);
    UNROLLED for (int k = kKept - 1; k > 0; --k) kept[k] = fma(-weight, v.at[k], kept[k - 1]);
    kept[0] = entering - weight;
    return left;
  }
};

extern "C" __global__ void __launch_bounds__(WARPS * kWarp) back_transform(const __grid_constant__ BackTransform problem) {
  SharedStorage& shared = shared_memory<SharedStorage>();
  const unsigned strips = problem.strips, matrix = blockIdx.x / strips;
  const int warp = warp_in_block(), warps = blockDim.x / kWarp, positions = problem.reflectors.positions;
  const View strip = problem.vectors.view(matrix).from(0, blockIdx.x % strips * kWarp);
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
