// What the tiled kernels for any strides share: their tasks, which a thread block takes in turn.
#include "_kernels/fragment.cuh"
#include "_ops/gemm/kernels/problem.cuh"

constexpr int kTileRows = TILE_ROWS, kTileColumns = TILE_COLUMNS, kStep = TILE_DEPTH;
constexpr int kRowBlocks = kTileRows / kBlock, kColumnBlocks = kTileColumns / kBlock, kSlices = kStep / kBlock;
constexpr int kBandTiles = BAND_TILES;

struct TiledGemm { FIELDS_OF(TiledGemm, problem, has_vectors, tiles, band_tiles, last_band, tasks); };

// One split-K part of one tile. It has at least one step, which may be all zeros.
struct WorkTile {
  Member member;
  int part, first_row, first_column, first_depth, end_depth;

  // Tiles go down a band of rows before they move right, so that those running together share operands in L2.
  WorkTile(const TiledGemm& arguments, unsigned number) {
    const CudaProblem& problem = arguments.problem;
    unsigned band = arguments.tiles.take_from(number), column = arguments.band_tiles.take_from(band);
    const int down = divide_up(problem.rows, kTileRows);
    int row = band * kBandTiles;
    if (row + kBandTiles > down) row += arguments.last_band.take_from(column);
    else row += column % kBandTiles, column /= kBandTiles;
    if (problem.a_triangle > 0) row = down - 1 - row;  // the longest sums first
    member = problem.member_at(problem.members.take_from(number)), part = number;
    first_row = row * kTileRows, first_column = column * kTileColumns;
    const int part_depth = problem.split_k.part_depth;
    first_depth = part * part_depth, end_depth = min(first_depth + part_depth, int(problem.depth));
    if (problem.a_triangle > 0) end_depth = min(end_depth, first_row + kTileRows);
    if (problem.a_triangle < 0) first_depth = max(first_depth, first_row);
  }

  int steps() const { return max(divide_up(end_depth - first_depth, kStep), 1); }
};

// Where only a triangle is wanted, a thread block has one task.
inline bool is_outside_triangle(const TiledGemm& arguments) {
  const int triangle = arguments.problem.out_triangle;
  if (triangle == 0) return false;
  const WorkTile task(arguments, blockIdx.x);
  return !in_triangle(task.first_row + kTileRows - 1, task.first_column, triangle) &&
         !in_triangle(task.first_row, task.first_column + kTileColumns - 1, triangle);
}

// A thread's four columns of a block of sums lie in runs of 16 bytes.
constexpr int kRunColumns = 16 / sizeof(Entry);
inline int sum_column(int c) { return kRunColumns == 2 ? fragment_column(c) : lane() % 4 * 4 + c / 2 + c % 2 * 2; }
