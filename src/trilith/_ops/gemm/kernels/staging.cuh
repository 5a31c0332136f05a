// The tiled kernels' operands on their way through shared memory. The copies, by cp.async, run some steps ahead of the
// products, on into a thread block's next task.
#include "_ops/gemm/kernels/tiles.cuh"

constexpr int kCopyStages = COPY_STAGES, kVector = 16 / sizeof(Entry);

// One step of an operand's tile lies in lines as memory has them: rows, or if it is transposed, columns.
template <bool kIsB> struct TileShape {
  static constexpr bool kIsTransposed = kIsB ? B_IS_TRANSPOSED : A_IS_TRANSPOSED;
  static constexpr int kRows = kIsB ? kTileColumns : kTileRows;
  static constexpr int kLines = kIsTransposed ? kStep : kRows;
  static constexpr int kLength = !kIsTransposed ? kStep : kRows == 96 ? 128 : kRows;  // a power of two

  // A lane's two rows of a fragment. b's are those that `sum_column` expects.
  static constexpr int kRowsApart = kIsB && kRunColumns == 4 ? 1 : 8;
  static unsigned own_row() { return threadIdx.x % kWarp / 4 * (kRowsApart == 1 ? 2 : 1); }

  static const Factor& factor_of(const CudaProblem& problem) { return kIsB ? problem.b : problem.a; }
  static Index line_stride(const Factor& factor) { return kIsTransposed ? factor.column_stride : factor.row_stride; }

  // An entry in memory, and how far the operand goes on from it in the tile.
  struct Cursor {
    const Entry* at;
    int lines_left, entries_left;

    void start(const CudaProblem& problem, const WorkTile& task, int line, int entry) {
      const int top = kIsB ? task.first_column : task.first_row, row = kIsTransposed ? entry : line;
      const int k = task.first_depth + (kIsTransposed ? line : entry), depth_left = task.end_depth - k;
      const int rows_left = min(int(kIsB ? problem.columns : problem.rows) - top, +kRows) - row;
      at = factor_of(problem).of(task.member).data + factor_of(problem).offset_of(top + row, k);
      lines_left = kIsTransposed ? depth_left : rows_left, entries_left = kIsTransposed ? rows_left : depth_left;
    }

    void advance(const Factor& factor) {
      at += kStep * factor.column_stride;
      (kIsTransposed ? lines_left : entries_left) -= kStep;
    }
  };
};

// For copies of kCount entries each: whole vectors, or single entries at any strides.
template <bool kIsB, int kCount> struct alignas(128) SwizzledTile : TileShape<kIsB> {
  using Shape = TileShape<kIsB>;
  using Shape::kIsTransposed, Shape::kLines, Shape::kLength, Shape::kRowsApart;
  static constexpr bool kIsWide = sizeof(Entry) == 8;
  Entry entries[kLines * kLength];

  // The swizzle spreads a fragment over all banks.
  static unsigned place_of(unsigned line, unsigned entry) {
    const unsigned of_rows = kLength > kBlock ? line / (kRowsApart == 1 ? 2 : 1) % 2 * 16 : 0;
    return line * kLength + entry ^ (kIsWide ? line % 4 * 4 : kIsTransposed ? line / 4 % 4 * 8 : of_rows);
  }

  // At a thread's own place, plus a fixed line and entry that share no bits with its own.
  template <class T = Entry> T& at(unsigned own_place, unsigned line, unsigned entry) {
    constexpr unsigned kBanks = 128 / sizeof(Entry);
    const unsigned fixed = place_of(line, entry);
    return reinterpret_cast<T&>((entries + (own_place ^ fixed % kBanks))[fixed / kBanks * kBanks]);
  }

  // A lane's own place, for the fragments from a block of rows and a slice of the depth on.
  static unsigned fragment_place(const CudaProblem&, const WorkTile&, unsigned block, unsigned slice) {
    const unsigned row = block * kBlock + Shape::own_row(), k = slice * kBlock + threadIdx.x % 4 * (kIsWide ? 1 : 4);
    return kIsTransposed ? place_of(k, row) : place_of(row, k);
  }

  // Two rows, by four places along the depth. Both operands have the same places, which is all that a product needs.
  Fragment fragment(unsigned place, int later_block, int later_slice) {
    const int top = later_block * kBlock, first = later_slice * kBlock;
    Fragment block;
    for_each_entry([&](int r, int c) {
      const int row = top + r * kRowsApart, k = first + (kIsWide ? 4 : 1) * c;
      Real& entry = block.at[r][c];
      if constexpr (kIsTransposed && kRowsApart == 1) entry = Run<Entry, 2>(at<Run<Entry, 2>>(place, k, top)).at[r];
      else if constexpr (kIsTransposed) entry = at(place, k, row);
      else if constexpr (kIsWide) entry = at(place, row, k);
      else entry = Run<Entry, 4>(at<Run<Entry, 4>>(place, row, first)).at[c];
    });
    return block;
  }

  // A thread's share of the copies, with zeros beyond the edges. A branch would cost as much as many copies.
  template <int kThreads> class Reader {
    static constexpr int kLanes = kLength / kCount, kLinesAtOnce = kThreads / kLanes;
    static_assert(kLinesAtOnce > 0 && kLinesAtOnce <= kLines);
    const unsigned own_line = threadIdx.x % kThreads / kLanes, own_entry = threadIdx.x % kLanes * kCount;
    typename Shape::Cursor own;

   public:
    void start(const CudaProblem& problem, const WorkTile& task) { own.start(problem, task, own_line, own_entry); }

    void copy_next(SwizzledTile& to, const Factor& factor) {
      const int lines = own.entries_left > 0 ? own.lines_left : 0;
      const Entry* from = own.at;
      UNROLLED for (int line = 0; line < kLines; line += kLinesAtOnce, from += kLinesAtOnce * to.line_stride(factor)) {
        const auto* run = reinterpret_cast<const Run<Entry, kCount>*>(from);
        cp_async_or_zero(&to.at(place_of(own_line, own_entry), line, 0), run, line < lines);
      }
      own.advance(factor);
    }
  };
};

// For floats whose lines are contiguous, but start anywhere. Single entries would have to pass through L1, at half the
// speed. So the aligned vectors that cover a line are copied, and it lies as far off as it does in memory.
template <bool kIsB> struct alignas(128) ShiftedTile : TileShape<kIsB> {
  using Shape = TileShape<kIsB>;
  using Shape::kIsTransposed, Shape::kLines, Shape::kLength;
  static constexpr int kPitch = kLength + (kIsTransposed ? 8 : 4);
  Entry entries[kLines * kPitch];

  // Lines that are a multiple of four apart have the same.
  static int shift_of(const Entry* line) { return Index(line) / sizeof(Entry) % kVector; }

  static Run<int, 2> fragment_place(const CudaProblem& problem, const WorkTile& task, int block, int slice) {
    const Factor factor = Shape::factor_of(problem).of(task.member);
    Run<int, 2> places;
    UNROLLED for (int r = 0; r < 2; ++r) {
      const int row = block * kBlock + Shape::own_row() + r * Shape::kRowsApart, k = slice * kBlock + lane() % 4;
      const int line = kIsTransposed ? k : row, entry = kIsTransposed ? row : k;
      places.at[r] = line * kPitch + entry + shift_of(factor.data + line * Shape::line_stride(factor));
    }
    return places;
  }

  Fragment fragment(Run<int, 2> places, int later_block, int later_slice) const {
    Fragment block;
    for_each_entry([&](int r, int c) {
      const int row = later_block * kBlock, k = later_slice * kBlock + 4 * c;
      block.at[r][c] = (entries + places.at[r])[kIsTransposed ? k * kPitch + row : row * kPitch + k];
    });
    return block;
  }

  // The last vectors of the lines are one more copy, with a thread to a line.
  template <int kThreads> class Reader {
    static constexpr int kLanes = kLength / kVector, kLinesAtOnce = kThreads / kLanes;
    static_assert(kLinesAtOnce % 4 == 0 && kLines <= kThreads);
    const int thread = threadIdx.x % kThreads, own_line = thread / kLanes, own_entry = thread % kLanes * kVector;
    typename Shape::Cursor own, last;

   public:
    void start(const CudaProblem& problem, const WorkTile& task) {
      const auto start_aligned = [&](auto& cursor, int line, int entry) {
        cursor.start(problem, task, line, entry);
        const int shift = shift_of(cursor.at);
        cursor.at -= shift, cursor.entries_left += shift;
      };
      start_aligned(own, own_line, own_entry), start_aligned(last, thread, kLength);
    }

    // A vector that an edge cuts takes twice the instructions. compute-sanitizer counts all its bytes as read, so in
    // the lines that may end an allocation it goes entry by entry.
    void copy_next(ShiftedTile& to, const Factor& factor) {
      const auto is_cut = [](auto& cursor) { return 0 < cursor.entries_left && cursor.entries_left < kVector; };
      if (!any_lane(is_cut(own) || is_cut(last))) copy<kWhole>(to, factor);
      else if (kIsTransposed && own.lines_left + own_line > kLines) copy<kFirstBytes>(to, factor);
      else copy<kEachEntry>(to, factor);
      own.advance(factor), last.advance(factor);
    }

   private:
    enum Reading { kWhole, kFirstBytes, kEachEntry };

    template <Reading kReading> void copy(ShiftedTile& to, const Factor& factor) const {
      const auto copy_vector = [&](int place, const Entry* from, const auto& cursor, int line) {
        const auto* vector = reinterpret_cast<const uint4*>(from);
        const bool is_read = line < (cursor.entries_left > 0 ? cursor.lines_left : 0);
        const int entries = is_read ? min(cursor.entries_left, +kVector) : 0;
        if (kReading == kFirstBytes) cp_async_bytes(to.entries + place, vector, entries * sizeof(Entry));
        else if (kReading == kWhole || entries % kVector == 0) cp_async_or_zero(to.entries + place, vector, is_read);
        else
          UNROLLED for (int i = 0; i < kVector; ++i) cp_async_or_zero(to.entries + place + i, from + i, i < entries);
      };
      const Entry* from = own.at;
      UNROLLED for (int line = 0; line < kLines; line += kLinesAtOnce, from += kLinesAtOnce * to.line_stride(factor))
        copy_vector((own_line + line) * kPitch + own_entry, from, own, line);
      if (thread < kLines) copy_vector(thread * kPitch + kLength, last.at, last, 0);
    }
  };
};

template <class A, class B> struct Stage {
  using TileOfA = A;
  using TileOfB = B;
  A a;
  B b;
};

template <int kCount> using SwizzledStage = Stage<SwizzledTile<false, kCount>, SwizzledTile<true, kCount>>;
using ShiftedStage = Stage<ShiftedTile<false>, ShiftedTile<true>>;

inline int next_stage(int index) { return index + 1 < kCopyStages ? index + 1 : 0; }

// Copies all the steps of a thread block's tasks, by so many threads. After the last task it copies zeros.
template <class Stage, int kThreads> class StepReader {
 public:
  explicit StepReader(const TiledGemm& arguments) : arguments(arguments) {}

  // These three make a step, and one group of cp.async.
  void advance() {
    if (--steps_left > 0 || next_task >= int(arguments.tasks)) return;
    const WorkTile task(arguments, next_task);
    a.start(arguments.problem, task), b.start(arguments.problem, task);
    next_task += gridDim.x, steps_left = task.steps();
  }
  void copy_a(Stage& to) { a.copy_next(to.a, arguments.problem.a); }
  void copy_b(Stage& to) { b.copy_next(to.b, arguments.problem.b), cp_async_commit_group(); }

  void copy_steps(Stage* first, int count) {
#pragma unroll 1
    for (int index = 0; index < count; ++index) advance(), copy_a(first[index]), copy_b(first[index]);
  }

 private:
  const TiledGemm& arguments;
  typename Stage::TileOfA::template Reader<kThreads> a;
  typename Stage::TileOfB::template Reader<kThreads> b;
  int next_task = blockIdx.x, steps_left = 0;
};
