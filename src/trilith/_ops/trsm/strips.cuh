// What streamed.cu and lone.cu have in common: how strips of 32 rows are read, and how their solutions pass on.
#include "_kernels/view.cuh"

struct Sweep { FIELDS_OF(Sweep, l, b, x, mirror, mirrors_x, batch); };

constexpr int kVectors = VECTORS;

// How a strip's solved entries pass to other thread blocks, a row in each lane. They are their own flag, which saves
// a trip to memory. Zeros mean that it is empty, so it holds the entries' bits inverted.
struct Handoff {
  using Bits = BitsOf<sizeof(Real)>::Type;

  struct Polled {
    Bits bits[kVectors];

    bool is_full() const {
      bool has_all = true;
      UNROLLED for (Bits word : bits) has_all &= word != 0;
      return __all_sync(kAllLanes, has_all);
    }

    Real entry(int vector) const {
      const Bits inverted = ~bits[vector];
      return reinterpret_cast<const Real&>(inverted);
    }
  };

  Bits bits[kVectors][kWarp];

  // One NaN would look empty, and becomes another.
  void store(const Vector<kVectors>& row) {
    UNROLLED for (int v = 0; v < kVectors; ++v)
      store_relaxed(&bits[v][lane()], max(~reinterpret_cast<const Bits&>(row.at[v]), Bits(1)));
  }

  Polled poll() const {
    Polled seen;
    UNROLLED for (int v = 0; v < kVectors; ++v) seen.bits[v] = load_relaxed(&bits[v][lane()]);
    return seen;
  }
};

// Waits for the oldest of a warp's groups of copies, when two to four are under way.
inline void await_oldest_of(int stages) {
  if (stages == 2) cp_async_wait_group<1>();
  else if (stages == 3) cp_async_wait_group<2>();
  else cp_async_wait_group<3>();
  __syncwarp();
}

// A factor as it lies in memory, so that whole words can be copied. A line is a row or a column, and may run backwards.
struct FactorLines {
  const bool is_by_rows;
  const View lines;
  const bool is_reversed;

  explicit FactorLines(const View& l)
      : is_by_rows(l.is_row_major()), lines(is_by_rows ? l : l.transposed()), is_reversed(lines.column_stride < 0) {}

  View square(int strip, int column) const {
    return lines.from((is_by_rows ? strip : column) * kWarp, (is_by_rows ? column : strip) * kWarp);
  }

  bool has_lines_of_words() const {
    const Index offsets = Index(lines.data + is_reversed) | (lines.row_stride | lines.columns) * sizeof(Real);
    return lines.column_stride == (is_reversed ? -1 : 1) && offsets % sizeof(Word) == 0;
  }
};
