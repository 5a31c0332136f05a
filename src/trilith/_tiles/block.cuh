// A 16x16 block in the registers of one warp, and its place in memory.
#include "_tiles/real.cuh"

constexpr int kBlock = 16;

// Each lane holds a patch of 2 rows by 4 columns. The tensor core numbers its rows and columns
// otherwise, but a product does not mind an order that all its operands share. This order
// lets a lane read its patch as vectors, from a row-major or a column-major matrix.
struct alignas(16) Block {
  Real at[2][4];
};

inline int patch_row() { return lane() / 4 * 2; }
inline int patch_column() { return lane() % 4 * 4; }
inline int lane_holding(int row, int column) { return row / 2 * 4 + column / 4; }

template <class Visit> void for_each_entry(Visit visit) {
  UNROLLED for (int r = 0; r < 2; ++r)
    UNROLLED for (int c = 0; c < 4; ++c) visit(r, c);
}

inline bool on_diagonal(int r, int c) { return patch_row() + r == patch_column() + c; }

inline void operator+=(Block& a, const Block& b) {
  for_each_entry([&](int r, int c) { a.at[r][c] += b.at[r][c]; });
}

inline void operator-=(Block& a, const Block& b) {
  for_each_entry([&](int r, int c) { a.at[r][c] -= b.at[r][c]; });
}

inline Block lower_triangle(Block block) {
  for_each_entry([&](int r, int c) {
    if (patch_column() + c > patch_row() + r) block.at[r][c] = 0;
  });
  return block;
}

// sum += a * b^T on the tensor core. a and b are the two rows of a lane's patch, in the operands' type.
template <class Row> void multiply_add(Block& sum, const Row (&a)[2], const Row (&b)[2]) {
  auto& s = sum.at;
  mma(s[0][0], s[0][2], s[1][0], s[1][2], a[0], a[1], b[0]);
  mma(s[0][1], s[0][3], s[1][1], s[1][3], a[0], a[1], b[1]);
}

// Room for a block in memory, in any of its forms: packed for products, as a Triangle, or as it is.
struct alignas(16) Slot {
  Real entries[kBlock * kBlock];

  template <class T> T* as() { return reinterpret_cast<T*>(entries); }
  template <class T> const T* as() const { return reinterpret_cast<const T*>(entries); }

  Block get() const { return as<Block>()[lane()]; }
  void put(const Block& block) { as<Block>()[lane()] = block; }
};
