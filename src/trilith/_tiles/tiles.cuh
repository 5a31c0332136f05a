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

// All threads start to copy slabs from global to shared memory.
template <int kSlabs> void copy_slabs_async(Slab* to, const Slab* from) {
  constexpr int kWords = kSlabs * sizeof(Slab) / sizeof(uint4);
  uint4* own_to = reinterpret_cast<uint4*>(to) + threadIdx.x;
  const uint4* own_from = reinterpret_cast<const uint4*>(from) + threadIdx.x;
  UNROLLED for (int word = 0; word < kWords; word += kTileThreads) copy_async(own_to + word, own_from + word);
}
