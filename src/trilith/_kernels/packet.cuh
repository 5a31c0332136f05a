// Half is data, and half says which round's it is, as in NCCL's LL protocol. So no flag or fence is needed.
using Packet = unsigned long long;

inline Packet packet_of(unsigned data, unsigned round) { return Packet(round) << 32 | data; }
inline unsigned round_of(Packet packet) { return packet >> 32; }
