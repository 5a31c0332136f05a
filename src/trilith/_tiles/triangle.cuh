// The 16-wide factor and solve, a row to each lane, in the element type's own arithmetic.
//
// They substitute and never invert, so they are backward stable however ill-conditioned the block.
#include "_tiles/block.cuh"

constexpr int kQuarters = 4;

// The factor of a diagonal block, by columns, with reciprocals on its diagonal.
// What lies above the diagonal is undefined.
struct Triangle {
  Row columns[kBlock];
};

// Takes the row's finished entry k out of its entries from `first` on.
inline void eliminate(Row& row, int k, int first, const Row column) {
  UNROLLED for (int later = first; later < kBlock; ++later) row.at[later] = fma(-row.at[k], column.at[later], row.at[later]);
}

// row = row * triangle^-T. `await_quarter` is called before each quarter of the triangle is read.
template <class Await> void substitute(Row& row, const Triangle& triangle, Await await_quarter) {
  UNROLLED for (int k = 0; k < kBlock; ++k) {
    if (k % 4 == 0) await_quarter(k / 4);
    const Row column = triangle.columns[k];
    row.at[k] *= column.at[k];
    eliminate(row, k, k + 1, column);
  }
}

inline float reciprocal_root(float x) { return estimate_rsqrt(x); }

// One step of third order takes the estimate's 22 bits to all 53.
inline double reciprocal_root(double x) {
  const double estimate = estimate_rsqrt(x), error = fma(-x * estimate, estimate, 1.0);
  return fma(estimate * error, fma(0.375, error, 0.5), estimate);
}

// Factors the block in the first 16 lanes, records that in `triangle`, and solves the other lanes' rows against it.
// `diagonal` is a copy of the row's entry on the diagonal, and its pivot is returned; from there on the row is undefined.
// `announce_quarter` is called as each quarter is recorded.
//
// This is the chain that all else waits for. So every lane works out each pivot for itself, from entries that were
// sent a step ahead, and only what is not needed within two steps goes through shared memory.
template <class Announce> Real factor(Row& row, Real diagonal, Triangle& triangle, Announce announce_quarter) {
  Real pivot = from_lane(0, diagonal), below_pivot = from_lane(1, row.at[0]), next_diagonal = from_lane(1, diagonal);
  Real own_pivot = 0;
  __syncwarp();
  UNROLLED for (int k = 0; k < kBlock; ++k) {
    const Real reciprocal = reciprocal_root(pivot), entry = row.at[k] *= reciprocal;
    diagonal = fma(-entry, entry, diagonal);
    own_pivot = lane() == k ? pivot : own_pivot;
    if (k + 1 < kBlock) {
      const Real below = below_pivot * reciprocal;
      pivot = fma(-below, below, next_diagonal);
      row.at[k + 1] = fma(-entry, below, row.at[k + 1]);
    }
    if (k + 2 < kBlock) {
      below_pivot = from_lane(k + 2, row.at[k + 1]), next_diagonal = from_lane(k + 2, diagonal);
      row.at[k + 2] = fma(-entry, from_lane(k + 2, entry), row.at[k + 2]);
    }
    if (lane() < kBlock) triangle.columns[k].at[lane()] = lane() == k ? reciprocal : entry;
    __syncwarp();
    if (k % 4 == 3) announce_quarter(k / 4);
    eliminate(row, k, k + 3, triangle.columns[k]);
  }
  return own_pivot;
}

// Gives a row that `factor` has been through its entry on the diagonal, and zeros after that.
inline void finish_at_diagonal(Row& row, Real root) {
  UNROLLED for (int k = 0; k < kBlock; ++k) row.at[k] = k < lane() ? row.at[k] : k == lane() ? root : 0;
}
