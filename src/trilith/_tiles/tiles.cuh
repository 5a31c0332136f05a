// 64x64 tiles, each the work of four warps, and their packed form in the workspace.
#include "_tiles/products.cuh"

constexpr int kTileBlocks = 4;
constexpr int kTile = kTileBlocks * kBlock;
constexpr int kTileThreads = kTileBlocks * kWarp;

// One warp's 16 rows of a tile.
struct Strip {
  Block blocks[kTileBlocks];

  // Takes out the first block and moves the others up. A loop that does so need not be unrolled.
  Block shift() {
    const Block first = blocks[0];
    UNROLLED for (int column = 1; column < kTileBlocks; ++column) blocks[column - 1] = blocks[column];
    return first;
  }
};

// 16 columns of a packed tile. A row of tiles is one contiguous run of slabs.
struct Slab {
  Slot blocks[kTileBlocks];
};

// All threads start to copy a constant number of slots from global to shared memory.
inline void copy_slots_async(Slot* to, const Slot* from, int count) {
  const int words = count * sizeof(Slot) / sizeof(uint4);
  uint4* own_to = to->as<uint4>() + threadIdx.x;
  const uint4* own_from = from->as<uint4>() + threadIdx.x;
  UNROLLED for (int word = 0; word < words; word += kTileThreads) {
    if (threadIdx.x % kTileThreads < words - word) copy_async(own_to + word, own_from + word);
  }
}

inline void copy_slabs_async(Slab* to, const Slab* from, int count) {
  copy_slots_async(to->blocks, from->blocks, count * kTileBlocks);
}

// A diagonal tile has nothing above its diagonal blocks.
inline void copy_diagonal_tile_async(Slab* to, const Slab* from) {
  UNROLLED for (int column = 0; column < kTileBlocks; ++column)
    copy_slots_async(to[column].blocks + column, from[column].blocks + column, kTileBlocks - column);
}
