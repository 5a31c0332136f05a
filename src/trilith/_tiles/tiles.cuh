// Square tiles, each the work of a warp for every 16 rows, and their packed form in the workspace.
#include "_tiles/products.cuh"

constexpr int kTileBlocks = TILE_BLOCKS;
constexpr int kTile = kTileBlocks * kBlock;

// One warp's 16 rows of a tile.
struct Strip {
  Block blocks[kTileBlocks];
};

// 16 columns of a packed tile. A row of tiles left of the diagonal is one contiguous run of slabs.
struct Slab {
#if FAST
  HalfSlot blocks[kTileBlocks];
#else
  Slot blocks[kTileBlocks];
#endif
};

inline Index triangular(int side) { return Index(side) * (side + 1) / 2; }
