// Matrices of order up to LENGTH <= WIDTH <= 32. WIDTH lanes hold each, a line to a lane, so several share a warp.
#include "_kernels/view.cuh"

constexpr int kWidth = WIDTH, kLength = LENGTH;
constexpr int kThreads = 128;

using Line = Vector<kLength>;
using Square = Real[kWidth][kWidth + 1];  // padded against bank conflicts

inline int own_line() { return threadIdx.x % kWidth; }

// Which matrix this lane helps with. Past the batch's end, its warp still needs it for its shuffles.
inline Index own_matrix() { return Index(blockIdx.x) * (kThreads / kWidth) + threadIdx.x / kWidth; }

template <class Scratch> Scratch& own_scratch() {
  static_assert(sizeof(Scratch) == SCRATCH_BYTES);
  return shared_memory<Scratch[kThreads / kWidth]>()[threadIdx.x / kWidth];
}

inline void transpose(Line& line, Square& square) {
  UNROLLED for (int k = 0; k < kLength; ++k) square[own_line()][k] = line.at[k];
  __syncwarp();
  UNROLLED for (int k = 0; k < kLength; ++k) line.at[k] = square[k][own_line()];
  __syncwarp();
}

// Entries `first` to `end` of a line that starts at `entry`. The others are zero.
inline Line load_line(const Real* entry, Index stride, int first, int end) {
  Line line;
  UNROLLED for (int k = 0; k < kLength; ++k, entry += stride) line.at[k] = first <= k && k < end ? *entry : 0;
  return line;
}

// Neighbouring lanes should touch neighbouring addresses, so in these two they may have a column each for a while.
inline Line load_own_row(const View& a, bool exists, Square& square) {
  const int own = own_line(), rows = exists ? a.rows : 0;
  if (!a.is_row_major()) return load_line(a.address(own, 0), a.column_stride, 0, own < rows ? a.columns : 0);
  Line line = load_line(a.address(0, own), a.row_stride, 0, own < a.columns ? rows : 0);
  transpose(line, square);
  return line;
}

inline void store_own_row(View a, bool exists, Line line, Square& square) {
  if (a.is_row_major()) transpose(line, square), a = a.transposed();
  Real* entry = a.address(own_line(), 0);
  UNROLLED for (int k = 0; k < kLength; ++k, entry += a.column_stride)
    if (exists && own_line() < a.rows && k < a.columns) *entry = line.at[k];
}

// The first of the matrix's lines that has failed, counted from 1; or 0.
inline int first_failure(bool has_failed) {
  const unsigned own_lanes = __ballot_sync(kAllLanes, has_failed) >> (lane() - own_line());
  return __ffs(own_lanes & kAllLanes >> (kWarp - kWidth));
}
