// The last slabs before a diagonal tile, which every later tile waits for.
//
// They bypass the flags, the pipeline and the mainloop. The consumers poll their words, as in NCCL's LL protocol, put
// them in the triangle's spare room, and subtract them as they do the tile's own columns.
#include "_kernels/tile_graph.cuh"
#include "_ops/potrf/square.cuh"

// As many as there is room for. The mainloop has then ended by the time that the last one comes.
constexpr int kLeadingSlabs = FAST ? 0 : (kTileBlocks - 1) / 2;
using DiagonalSquare = Square<kLeadingSlabs>;

constexpr unsigned kUnwritten = ~0u;

// By all consumers of the task that will write them. Their reader first awaits that task's flag for earlier slabs.
inline void mark_unwritten(Slab* slabs) {
  constexpr int kWords = kLeadingSlabs * sizeof(Slab) / sizeof(uint4);
  for (int word = threadIdx.x; word < kWords; word += kTileBlocks * kWarp)
    reinterpret_cast<uint4*>(slabs)[word] = {kUnwritten, kUnwritten, kUnwritten, kUnwritten};
}

// A warp waits for two of a slab's blocks, from `first` on, and puts them in a column of the square. Data may look
// unwritten, so the wait also ends once the slab's flag has reached `target`.
inline void fetch_leading(const DiagonalSquare& square, int first, int column, const Slab& slab,
                          const Counter& finished, int target) {
#if !FAST
  using Bits = unsigned long long;
  constexpr int kEach = sizeof(Slot) / sizeof(Bits) / kWarp;
  Bits words[2][kEach];
  unsigned form = 0;
  for (bool is_signalled = false;;) {
    unsigned largest = 0;
    UNROLLED for (int block = 0; block < 2; ++block)
      UNROLLED for (int i = 0; i < kEach; ++i) {
        const Bits word = words[block][i] = load_relaxed(&slab.blocks[first + block].as<Bits>() + i * kWarp + lane());
        largest = max(largest, max(unsigned(word), unsigned(word >> 32)));
      }
#if HAS_FORMS
    const unsigned four_forms = load_relaxed(reinterpret_cast<const unsigned*>(&slab.forms) + first / 4);
    form = four_forms >> (first % 4 + lane() % 2) * 8 & 0xff;
#endif
    const int seen = load_relaxed(&finished.value);
    if (is_signalled || !any_lane(largest == kUnwritten || form == kUnwritten >> 24)) break;
    if (!any_lane(seen < target)) load_acquire(&finished.value), is_signalled = true;
  }
  UNROLLED for (int block = 0; block < 2; ++block) {
    Bits* to = &square.slots[square.place_of(first + block, column)].as<Bits>();
    UNROLLED for (int i = 0; i < kEach; ++i) to[i * kWarp + lane()] = words[block][i];
  }
  if (HAS_FORMS && lane() < 2) square.forms[square.place_of(first + lane(), column)] = form;
#endif
}
