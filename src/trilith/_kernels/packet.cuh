// Data that passes between running warps with no flag or fence.
#include "_kernels/ptx.cuh"

// Half is data, and half says which round's it is, as in NCCL's LL protocol.
using Packet = unsigned long long;

inline Packet packet_of(unsigned data, unsigned round) { return Packet(round) << 32 | data; }
inline unsigned round_of(Packet packet) { return packet >> 32; }

// One number, in shared or global memory that starts as zeros. Rounds count from 0.
template <class T> struct Letter {
  static constexpr int kParts = sizeof(T) / sizeof(unsigned);
  using Parts = Run<unsigned, kParts>;
  Packet packets[kParts];

  void post(T value, int round) {
    const Parts parts = reinterpret_cast<const Parts&>(value);
    UNROLLED for (int i = 0; i < kParts; ++i) store_relaxed(packets + i, packet_of(parts.at[i], round + 1));
  }

  // Returns whether it has come.
  bool read(T& value, int round) const {
    Parts parts;
    bool has_come = true;
    UNROLLED for (int i = 0; i < kParts; ++i) {
      const Packet packet = load_relaxed(packets + i);
      parts.at[i] = packet, has_come &= round_of(packet) == round + 1;
    }
    value = reinterpret_cast<const T&>(parts);
    return has_come;
  }

  // By a whole warp.
  T await(int round) const {
    T value;
    while (any_lane(!read(value, round))) continue;
    return value;
  }
};
