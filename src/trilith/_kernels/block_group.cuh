// Thread blocks that share a matrix. They run at the same time, so each may wait for the others.
#include "_kernels/packet.cuh"

// How they talk: not at all, since there is one; through a cluster's distributed shared memory; or through global
// memory, in a cooperative launch.
enum Link { kAlone, kCluster, kGrid };
constexpr Link kLink = Link(LINK);

struct BlockGroups {
  FIELDS_OF(BlockGroups, size, arrivals, packets);
};

// Each block has a `Message` for the others in each round.
template <class Message> class BlockGroup {
 public:
  const int size, rank, number;

  // In shared memory. `size` is known only at the launch, so the messages end it. Rounds use its halves in turn.
  struct Inbox {
    Mbarrier filled[2];
    Message* messages() { return reinterpret_cast<Message*>(this + 1); }
  };

  BlockGroup(const BlockGroups& groups, Inbox& inbox)
      : size(kLink == kAlone ? 1 : groups.size), rank(blockIdx.x % size), number(blockIdx.x / size), inbox(inbox),
        arrivals(groups.arrivals + number * COUNTER_WORDS), packets(groups.packets + number * 2 * size * kPackets) {
    if constexpr (kLink == kCluster) {
      if (threadIdx.x < 2) inbox.filled[threadIdx.x].init(1);
      cluster_sync();
    }
  }

  int count() const { return gridDim.x / size; }

  // After it, each thread sees what any has written to global memory.
  void sync() {
    if constexpr (kLink == kCluster) return cluster_sync();
    __syncthreads();
    if constexpr (kLink == kGrid) {
      const int awaited = ++syncs * size;
      if (threadIdx.x == 0) {
        __threadfence(), atomicAdd(arrivals, 1);
        while (load_acquire(arrivals) < awaited) continue;
      }
      __syncthreads();
    }
  }

  // The first kBytes of every block's message, by rank; of the first block's, kFirstBytes. `own` is in shared memory.
  // Two calls need a barrier between them.
  template <int kBytes, int kFirstBytes = kBytes> const Message* all_gather(const Message& own) {
    const unsigned half = rounds % 2, phase = rounds++ / 2;
    Message* all = inbox.messages() + half * size;
    const unsigned own_bytes = rank ? kBytes : kFirstBytes;
    if constexpr (kLink == kCluster) {
      constexpr unsigned kWords = kFirstBytes / sizeof(uint4);
      auto& filled = inbox.filled[half];
      constexpr unsigned kLanes = 8, kEach = (kWords + kLanes - 1) / kLanes;  // for each receiver
      const auto index_of = [&](int i) { return thread % kLanes + i * kLanes; };
      uint4 words[kEach];
      UNROLLED for (int i = 0; i < kEach; ++i) words[i] = part_of<const uint4>(own, min(index_of(i), kWords - 1));
#pragma unroll 1
      for (unsigned to = thread / kLanes; to < size; to += blockDim.x / kLanes)
        UNROLLED for (int i = 0; i < kEach; ++i)
          if (index_of(i) < own_bytes / sizeof(uint4))
            filled.st_async(to, &part_of<uint4>(all[rank], index_of(i)), words[i]);
      if (thread == 0) filled.arrive_expect_tx((size - 1) * kBytes + kFirstBytes);
      filled.wait_for_cluster(phase);
    } else {
      Packet* posted = packets + half * size * kPackets;
      for (unsigned i = threadIdx.x; i < own_bytes / sizeof(unsigned); i += blockDim.x)
        store_relaxed(posted + rank * kPackets + i, packet_of(part_of<const unsigned>(own, i), rounds));
      receive<kBytes / sizeof(unsigned), (kFirstBytes - kBytes) / sizeof(unsigned)>(all, posted);
      __syncthreads();
    }
    return all;
  }

 private:
  static constexpr int kPackets = sizeof(Message) / sizeof(unsigned), kAtOnce = 5;
  Inbox& inbox;
  int* const arrivals;
  Packet* const packets;
  const unsigned thread = from_lane(lane(), threadIdx.x);  // or the compiler would fetch it again in each round
  unsigned rounds = 0;
  int syncs = 0;

  template <class Part, class Whole> static Part& part_of(Whole& message, unsigned index) {
    return reinterpret_cast<Part*>(&message)[index];
  }

  // So many packets from each thread block, and so many more from the first.
  template <unsigned kUsed, unsigned kMore> void receive(Message* all, const Packet* posted) const {
    const unsigned end = size * kUsed + kMore;
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < end; first += kAtOnce * blockDim.x) {
      Packet got[kAtOnce];
      const auto for_each_packet = [&](auto visit) {
        UNROLLED for (int k = 0; k < kAtOnce; ++k)
          if (const unsigned i = first + k * blockDim.x; i < end) {
            const unsigned from = i < kMore ? 0 : (i - kMore) / kUsed;
            visit(got[k], from, from ? (i - kMore) % kUsed : i);
          }
      };
      for (bool is_stale = true; is_stale;) {
        is_stale = false;
        for_each_packet([&](Packet& packet, int from, int i) { packet = load_relaxed(posted + from * kPackets + i); });
        for_each_packet([&](Packet packet, int, int) { is_stale |= round_of(packet) != rounds; });
      }
      for_each_packet([&](Packet packet, int from, int i) { part_of<unsigned>(all[from], i) = packet; });
    }
  }
};
