// The 16-wide factor and solve, by one warp, in the element type's own arithmetic.
//
// Both go a quarter of the columns at a time, since one lane holds a whole row of a quarter.
// They substitute and never invert, so they are backward stable however ill-conditioned the block.
// All lanes do every step, for a branch would cost more; each keeps only the step of its own quarter.
#include "_tiles/block.cuh"

constexpr int kQuarters = 4;

// The factor of a diagonal block, by columns, with reciprocals on its diagonal.
// What lies above the diagonal is undefined.
struct Triangle {
  Vector<4> columns[kBlock][kQuarters];
};

// A 4x4 piece of a Triangle.
struct Piece {
  Vector<4> columns[4];

  Real& at(int row, int column) { return columns[column].at[row]; }
  Real at(int row, int column) const { return columns[column].at[row]; }
};

inline int own_quarter() { return lane() % kQuarters; }

// The piece in a quarter's columns whose rows match this lane's own columns.
inline Piece piece_of(const Triangle& triangle, int quarter) {
  Piece piece;
  UNROLLED for (int k = 0; k < 4; ++k) piece.columns[k] = triangle.columns[4 * quarter + k][own_quarter()];
  return piece;
}

// patch * corner^-T
inline Block solve_patch(Block patch, const Piece& corner) {
  UNROLLED for (int k = 0; k < 4; ++k)
    for_each_entry([&](int r, int c) {
      if (c == k) patch.at[r][c] *= corner.at(k, k);
      if (c > k) patch.at[r][c] = fma(-patch.at[r][k], corner.at(c, k), patch.at[r][c]);
    });
  return patch;
}

// Takes a solved quarter's share out of the columns to its right. The other columns are spoilt.
inline void update_later_quarters(Block& block, const Block& solved, int quarter, const Piece& piece) {
  const int owner = lane() - own_quarter() + quarter;
  Block left;
  for_each_entry([&](int r, int k) { left.at[r][k] = from_lane(owner, solved.at[r][k]); });
  UNROLLED for (int k = 0; k < 4; ++k)
    for_each_entry([&](int r, int c) { block.at[r][c] = fma(-left.at[r][k], piece.at(c, k), block.at[r][c]); });
}

inline void keep_own_quarter(Block& result, const Block& solved, int quarter) {
  const bool own = quarter == 0 || own_quarter() == quarter;
  for_each_entry([&](int r, int c) { result.at[r][c] = own ? solved.at[r][c] : result.at[r][c]; });
}

// block * triangle^-T. `await_quarter` is called before each quarter of the triangle is read.
template <class Await> Block substitute(Block block, const Triangle& triangle, Await await_quarter) {
  Block result = {};
  UNROLLED for (int quarter = 0; quarter < kQuarters; ++quarter) {
    await_quarter(quarter);
    const Piece piece = piece_of(triangle, quarter);
    const Block solved = solve_patch(block, piece);
    if (quarter + 1 < kQuarters) update_later_quarters(block, solved, quarter, piece);
    keep_own_quarter(result, solved, quarter);
  }
  return result;
}

inline float reciprocal_root(float x) { return estimate_rsqrt(x); }

// One step of third order takes the estimate's 22 bits to all 53.
inline double reciprocal_root(double x) {
  const double estimate = estimate_rsqrt(x), error = fma(-x * estimate, estimate, 1.0);
  return fma(estimate * error, fma(0.375, error, 0.5), estimate);
}

// The factor of a 4x4 piece on the diagonal.
struct Corner {
  Piece piece;
  Real pivots[4], reciprocals[4];
};

// Every lane factors the corner for itself, so that no pivot waits for a shuffle from the last.
inline Corner factor_corner(const Block& block, int quarter) {
  Corner corner = {};
  Piece& piece = corner.piece;
  UNROLLED for (int column = 0; column < 4; ++column)
    UNROLLED for (int row = column; row < 4; ++row)
      piece.at(row, column) = from_lane(lane_holding(4 * quarter + row, 4 * quarter), block.at[row % 2][column]);

  UNROLLED for (int k = 0; k < 4; ++k) {
    corner.pivots[k] = piece.at(k, k);
    corner.reciprocals[k] = piece.at(k, k) = reciprocal_root(piece.at(k, k));
    UNROLLED for (int row = k + 1; row < 4; ++row) {
      piece.at(row, k) *= piece.at(k, k);
      UNROLLED for (int column = k + 1; column <= row; ++column)
        piece.at(row, column) = fma(-piece.at(row, k), piece.at(column, k), piece.at(row, column));
    }
  }
  return corner;
}

// A solved quarter with other values on the block's diagonal.
inline Block with_diagonal(Block solved, int quarter, const Real (&diagonal)[4]) {
  UNROLLED for (int k = 0; k < 4; ++k) {
    Real& entry = solved.at[k % 2][k];
    entry = lane() == lane_holding(4 * quarter + k, 4 * quarter) ? diagonal[k] : entry;
  }
  return solved;
}

inline void record_quarter(Triangle& triangle, int quarter, const Block& solved) {
  UNROLLED for (int k = 0; k < 4; ++k) {
    auto* column = reinterpret_cast<Vector<2>*>(triangle.columns[4 * quarter + k]);
    if (own_quarter() == quarter) column[patch_row() / 2] = {solved.at[0][k], solved.at[1][k]};
  }
  __syncwarp();
}

// Turns the pivots on a block's diagonal into their roots.
inline Block with_roots(Block block) {
  const bool holds_left_pair = on_diagonal(0, 0);
  UNROLLED for (int r = 0; r < 2; ++r) {
    const Real pivot = holds_left_pair ? block.at[r][r] : block.at[r][r + 2];
    const Real root = root_from_reciprocal(pivot, reciprocal_root(pivot));
    UNROLLED for (int c = r; c < 4; c += 2) block.at[r][c] = on_diagonal(r, c) ? root : block.at[r][c];
  }
  return block;
}

// Returns the factor of a block's lower triangle, and records it in `triangle` for substitution.
// `announce_quarter` is called as each quarter is recorded. A failed pivot leaves NaN on the diagonal.
template <class Announce> Block factor(Block block, Triangle& triangle, Announce announce_quarter) {
  Block result = {};
  UNROLLED for (int quarter = 0; quarter < kQuarters; ++quarter) {
    const Corner corner = factor_corner(block, quarter);
    const Block solved = solve_patch(block, corner.piece);
    record_quarter(triangle, quarter, with_diagonal(solved, quarter, corner.reciprocals));
    announce_quarter(quarter);
    if (quarter + 1 < kQuarters) update_later_quarters(block, solved, quarter, piece_of(triangle, quarter));
    keep_own_quarter(result, with_diagonal(solved, quarter, corner.pivots), quarter);
  }
  return lower_triangle(with_roots(result));
}
