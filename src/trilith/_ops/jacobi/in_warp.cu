// Two-sided Jacobi sweeps over a square of order up to 32, in shared memory. With SINGULAR it is Kogbetliantz's method:
// both sets of vectors are products of rotations, and so orthogonal at any rank. Otherwise one triangle is kept.
//
// A round rotates each even place with the next, and then moves the places on as in a round-robin tournament. So all
// rounds use the same addresses, and a lane can keep its row of the vectors in registers.
#include "_kernels/lanes.cuh"
#include "_kernels/lines.cuh"
#include "_ops/jacobi/rotation.cuh"
#include "_ops/lascl/scale.cuh"

struct SmallSpectra {
  FIELDS_OF(SmallSpectra, a, left, right, values, info, notes, batch);
};

constexpr bool kSingular = SINGULAR, kHasVectors = VECTORS;
constexpr int kSides = 1 + kSingular, kPairs = kLength / 2;
constexpr int kBlocks = kSides * kPairs * (kPairs - 1) / 2;  // of 2x2 entries, off the diagonal
constexpr int kBlocksOfALane = kBlocks ? (kBlocks + kWidth - 1) / kWidth : 1;
constexpr int kMostSweeps = 60;

struct Scratch {
  alignas(alignof(Line)) Run<Rotation, kPairs> rotations[kSides];
  Square square;

  Real& at(int row, int column) { return kSingular || row < column ? square[row][column] : square[column][row]; }
};

// After kLength - 1 rounds each is back where it began.
constexpr int next_place(int place) {
  if (place == 0 || kLength == 2) return place;
  return place == 1 ? 2 : place % 2 ? place - 2 : place == kLength - 2 ? place + 1 : place + 2;
}

// A lane's 2x2 block. Its addresses are kept, two to a register: the compiler would work them out again in each round.
class Block {
 public:
  Block() = default;

  Block(int row_pair, int column_pair, Scratch& scratch) {
    const int top = 2 * row_pair, left = 2 * column_pair;
    const void* addresses[2 * kWords] = {&scratch.square[top][left], &scratch.rotations[0].at[row_pair],
                                         &scratch.rotations[kSingular].at[column_pair], &scratch};
    UNROLLED for (int i = 0; i < 4; ++i)
      addresses[kNext + i] = &scratch.at(next_place(top + i / 2), next_place(left + i % 2));
    const auto offset = [&](int i) { return unsigned(static_cast<const char*>(addresses[i]) - &shared_memory<char>()); };
    UNROLLED for (int i = 0; i < kWords; ++i) offsets[i] = from_lane(lane(), offset(2 * i) | offset(2 * i + 1) << 16);
  }

  static Block off_diagonal(int number, Scratch& scratch) {
    const int first = number % kPairs, second = (first + 1 + number / kPairs) % kPairs;
    return kSingular ? Block(first, second, scratch) : Block(min(first, second), max(first, second), scratch);
  }

  void load() {
    UNROLLED for (int i = 0; i < 4; ++i) entries[i / 2][i % 2] = (&at<Real>(kCorner))[i / 2 * (kWidth + 1) + i % 2];
  }

  void rotate() {
    const Rotation of_rows = at<Rotation>(kOfRows), of_columns = at<Rotation>(kOfColumns);
    UNROLLED for (int i = 0; i < 2; ++i) of_rows.apply(entries[0][i], entries[1][i]);
    UNROLLED for (int i = 0; i < 2; ++i) of_columns.apply(entries[i][0], entries[i][1]);
  }

  // On the diagonal. One that needs no rotation stays bit for bit, however long its warp's other matrices take.
  void diagonalise(Patience patience) {
    Real &a = entries[0][0], &b = entries[0][1], &c = entries[1][0], &d = entries[1][1];
    Rotated result{a, b, kSingular ? c : b, d};
    if (is_significant(fmax(fabs(b), fabs(result.c)), a, d))
      result = kSingular ? Rotated::general(a, b, c, d, patience) : Rotated::symmetric(a, b, d, patience);
    a = result.a, b = result.b, c = result.c, d = result.d;
    at<Rotation>(kOfRows) = result.of_rows;
    if (kSingular) at<Rotation>(kOfColumns) = result.of_columns;
  }

  void move_on() const {
    UNROLLED for (int i = 0; i < 4; ++i) at<Real>(kNext + i) = entries[i / 2][i % 2];
  }

 private:
  enum { kCorner, kOfRows, kOfColumns, kNext = 4, kWords = 4 };
  unsigned offsets[kWords];
  Real entries[2][2];

  template <class T> T& at(int address) const {
    return *at_offset<T>(shared_memory<char>(), offsets[address / 2] >> address % 2 * 16 & 0xffff);
  }
};

inline void take_round(Block& diagonal, Block (&blocks)[kBlocksOfALane], Line (&vectors)[kSides], Scratch& scratch,
                       Patience patience) {
  const int own = own_line();
  if (own < kPairs) diagonal.load(), diagonal.diagonalise(patience);
  UNROLLED for (Block& block : blocks) block.load();
  __syncwarp();
  if (own < kPairs) diagonal.move_on();
  UNROLLED for (Block& block : blocks) block.rotate();
  UNROLLED for (int i = 0; i < kBlocksOfALane; ++i)
    if (own + i * kWidth < kBlocks) blocks[i].move_on();
  UNROLLED for (int side = 0; side < kSides * kHasVectors; ++side) {
    const Run<Rotation, kPairs> rotations = scratch.rotations[side];
    Line line = vectors[side];
    UNROLLED for (int pair = 0; pair < kPairs; ++pair) rotations.at[pair].apply(line.at[2 * pair], line.at[2 * pair + 1]);
    UNROLLED for (int place = 0; place < kLength; ++place) vectors[side].at[next_place(place)] = line.at[place];
  }
  __syncwarp();
}

// Of the significant entries; or -1 if there are none.
inline Real largest_relative_size(const Square& square) {
  const int own = min(own_line(), kLength - 1);
  Real largest = -1;
  UNROLLED for (int k = 0; k < kLength; ++k) {
    const Real entry = square[own][k], first = square[own][own], second = square[k][k];
    const Real size = relative_size(entry, first, second);
    if ((kSingular ? k != own : k > own) & is_significant(entry, first, second)) largest = fmax(largest, size);
  }
  return largest_over_lanes(kWidth, largest);
}

// Returns its largest entry's exponent.
inline int load_scaled(const View& a, bool exists, Scratch& scratch) {
  Line row = load_own_row(a, exists, scratch.square);
  int largest = kLeastExponent;
  UNROLLED for (int k = 0; k < kLength; ++k) {
    if (own_line() >= a.rows || (!kSingular && k < own_line())) row.at[k] = 0;
    largest = max(largest, scaling_exponent(row.at[k]));
  }
  largest = largest_over_lanes(kWidth, largest);
  UNROLLED for (int k = 0; k < kLength; ++k)
    scratch.square[own_line()][k] = largest > kBias ? 0 : scaled_by(row.at[k], kLargestExponent - largest);
  __syncwarp();
  return largest;
}

template <class T> T from_line(int line, T value) { return from_lane(lane() - own_line() + line, value); }

extern "C" __global__ void __launch_bounds__(kThreads) jacobi_in_warp(const __grid_constant__ SmallSpectra problem) {
  Scratch& scratch = own_scratch<Scratch>();
  const Index matrix = own_matrix();
  const int own = own_line(), n = problem.a.rows;
  const bool exists = matrix < problem.batch;
  pdl_launch_dependents();
  pdl_wait();

  const Scale earlier = Scale::noted(exists ? problem.notes : nullptr, matrix);
  const int exponent = load_scaled(problem.a.view(matrix), exists, scratch);
  Line vectors[kSides];
  UNROLLED for (Line& line : vectors)
    UNROLLED for (int k = 0; k < kLength; ++k) line.at[k] = k == own;
  Block diagonal_block(own % kPairs, own % kPairs, scratch), blocks[kBlocksOfALane];
  UNROLLED for (int i = 0; i < kBlocksOfALane; ++i) blocks[i] = Block::off_diagonal(own + i * kWidth, scratch);
  bool is_unfinished;
#pragma unroll 1
  for (int sweep = 0;; ++sweep) {
    const Real largest = largest_relative_size(scratch.square);
    if (!any_lane(is_unfinished = largest >= 0) || sweep == kMostSweeps) break;
#pragma unroll 1
    for (int round = 1; round < kLength; ++round)
      take_round(diagonal_block, blocks, vectors, scratch, Patience{largest});
  }

  const Info info = exponent > kBias || !earlier.is_finite() ? kNotFinite : is_unfinished ? kNotConverged : kFine;
  const Real diagonal = own < n ? scratch.square[own][own] : 0, key = kSingular ? -fabs(diagonal) : diagonal;
  int rank = 0;
  UNROLLED for (int k = 0; k < kLength; ++k) {
    const Real other = from_line(k, key);
    rank += k < n && (other < key || (other == key && k < own));
  }
  if (own >= n) rank = own;
  const Real value = scaled_by(kSingular ? fabs(diagonal) : diagonal, exponent - kLargestExponent);
  if (exists && own < n) problem.values[matrix * n + rank] = info ? not_a_number() : scaled_by(value, earlier.shift());
  if (exists && own == 0) problem.info[matrix] = info;

  UNROLLED for (int side = 0; side < kSides * kHasVectors; ++side) {
    Line& line = vectors[side];
    const Real factor = info ? not_a_number() : side == 1 && diagonal < 0 ? -1 : 1;
    __syncwarp();
    UNROLLED for (int k = 0; k < kLength; ++k) scratch.square[own][from_line(k, rank)] = line.at[k] * from_line(k, factor);
    UNROLLED for (int k = 0; k < kLength; ++k) line.at[k] = scratch.square[own][k];
    store_own_row((side ? problem.right : problem.left).view(matrix), exists, line, scratch.square);
  }
}
