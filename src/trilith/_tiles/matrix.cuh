// The caller's square matrices: any strides, and any size, as if padded with the identity.
#include "_tiles/block.cuh"

// Each entry is touched once, so it should not push the workspace out of the cache.
template <int kCount> struct Streamed {
  static constexpr int kWords = sizeof(Vector<kCount>) / sizeof(uint4);

  static void load(Real* to, const Real* from) {
    if constexpr (kWords == 0) *reinterpret_cast<uint2*>(to) = __ldcs(reinterpret_cast<const uint2*>(from));
    UNROLLED for (int i = 0; i < kWords; ++i)
      reinterpret_cast<uint4*>(to)[i] = __ldcs(reinterpret_cast<const uint4*>(from) + i);
  }

  static void store(Real* to, Vector<kCount> vector) {
    if constexpr (kWords == 0) __stcs(reinterpret_cast<uint2*>(to), reinterpret_cast<uint2&>(vector));
    UNROLLED for (int i = 0; i < kWords; ++i)
      __stcs(reinterpret_cast<uint4*>(to) + i, reinterpret_cast<uint4*>(&vector)[i]);
  }
};

struct Matrix {
  Real* data;
  Index row_stride, column_stride;
  int n;

  Real* address(int row, int column) const { return data + row * row_stride + column * column_stride; }
  bool holds(int row, int column) const { return row < n && column < n; }
  Real entry(int row, int column) const { return holds(row, column) ? *address(row, column) : Real(row == column); }
};

// A lane's patch on its way from memory.
struct alignas(16) Fetched {
  Real entries[8];
};

// One warp's way to the blocks in one row of blocks. Columns are counted in blocks too.
class BlockRow {
 public:
  BlockRow(const Matrix& matrix, int block_row)
      : first_patch(matrix.address(block_row * kBlock + patch_row(), patch_column())),
        row_stride(matrix.row_stride),
        column_stride(matrix.column_stride),
        block_row(block_row),
        n(matrix.n),
        whole_blocks(block_row < n / kBlock ? n / kBlock : 0),
        row_vectors(has_vectors<4>(matrix.data, column_stride, row_stride)),
        column_vectors(has_vectors<2>(matrix.data, row_stride, column_stride)) {}

  // Starts to read a block. Its entries stay in the order they come in, as to sort them would wait for them.
  Fetched fetch(int column) const {
    const Real* patch = patch_in(column);
    Fetched fetched;
    if (row_vectors && column < whole_blocks) {
      UNROLLED for (int r = 0; r < 2; ++r) Streamed<4>::load(fetched.entries + 4 * r, patch + r * row_stride);
    } else if (column_vectors && column < whole_blocks) {
      UNROLLED for (int c = 0; c < 4; ++c) Streamed<2>::load(fetched.entries + 2 * c, patch + c * column_stride);
    } else {
      for_each_entry([&](int r, int c) { fetched.entries[4 * r + c] = column == block_row && on_diagonal(r, c); });
      for_each_entry_inside(column, [&](int r, int c, const Real& entry) { fetched.entries[4 * r + c] = entry; });
    }
    return fetched;
  }

  Block sorted(const Fetched& fetched, int column) const {
    const bool by_columns = !row_vectors && column_vectors && column < whole_blocks;
    Block block;
    for_each_entry([&](int r, int c) {
      block.at[r][c] = by_columns ? fetched.entries[2 * c + r] : fetched.entries[4 * r + c];
    });
    return block;
  }

  void store(int column, const Block& block) const {
    Real* patch = patch_in(column);
    auto& at = block.at;
    if (column_vectors && column < whole_blocks) {
      UNROLLED for (int c = 0; c < 4; ++c) Streamed<2>::store(patch + c * column_stride, {at[0][c], at[1][c]});
    } else if (row_vectors && column < whole_blocks) {
      UNROLLED for (int r = 0; r < 2; ++r)
        Streamed<4>::store(patch + r * row_stride, {at[r][0], at[r][1], at[r][2], at[r][3]});
    } else {
      for_each_entry_inside(column, [&](int r, int c, Real& entry) { entry = at[r][c]; });
    }
  }

 private:
  Real* first_patch;
  Index row_stride, column_stride;
  int block_row, n, whole_blocks;
  bool row_vectors, column_vectors;

  // Whether every line is contiguous and starts on a vector's boundary.
  template <int kCount> static bool has_vectors(const Real* data, Index along, Index across) {
    return along == 1 && (Index(data) | across * sizeof(Real)) % alignof(Vector<kCount>) == 0;
  }

  Real* patch_in(int column) const { return first_patch + column * kBlock * column_stride; }

  template <class Visit> void for_each_entry_inside(int column, Visit visit) const {
    const int rows_inside = n - block_row * kBlock - patch_row(), columns_inside = n - column * kBlock - patch_column();
    Real* top = patch_in(column);
    UNROLLED for (int c = 0; c < 4; ++c, top += column_stride) {
      if (c < columns_inside && rows_inside > 0) visit(0, c, top[0]);
      if (c < columns_inside && rows_inside > 1) visit(1, c, top[row_stride]);
    }
  }
};

// A kernel argument: matrices at equal distances in memory.
struct Batch {
  Real* data;
  Index batch_stride, row_stride, column_stride;

  Matrix matrix(Index index, int n) const { return {data + index * batch_stride, row_stride, column_stride, n}; }
};
