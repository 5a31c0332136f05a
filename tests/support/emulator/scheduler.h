// A GPU's threads as fibres on one CPU thread, run in an order that a seed picks.
#include <setjmp.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace host {

constexpr int kLanes = 32, kBarriers = 16;
constexpr int kStackBytes = 1 << 16, kGuardBytes = 1 << 18, kExchangeBytes = 128;
constexpr long kMaxTurnsWithoutProgress = 20'000, kMaxPollsWithoutProgress = 2'000'000;
constexpr unsigned char kPoison = 0xff;  // repeated, a NaN in every floating-point format

struct Index3 { unsigned x; };

enum class State { ready, yielded, at_warp_barrier, at_block_barrier, finished };

struct Thread {
  jmp_buf context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  State state = State::ready;
  bool started = false, waits_at_barrier = false;
  int barrier = 0, barrier_threads = 0, exchanges = 0;
  std::vector<std::function<int()>> async_copies;
  std::deque<decltype(async_copies)> copy_groups;
  std::vector<std::function<void()>> pending_wgmmas;
  std::deque<decltype(pending_wgmmas)> products;
};

struct Warp {
  Thread lanes[kLanes];
  alignas(16) char exchanged[2][kLanes * kExchangeBytes];
  bool blocked = false;

  bool all(State state) const { return std::ranges::all_of(lanes, [=](auto& t) { return t.state == state; }); }
  bool any(State state) const { return std::ranges::any_of(lanes, [=](auto& t) { return t.state == state; }); }
  void release() {
    blocked = false;
    for (Thread& thread : lanes) thread.state = State::ready;
  }
};

struct Barrier {
  int expected_threads = 0;
  std::vector<Warp*> arrived, waiting;
};

struct Cluster {
  std::vector<struct ThreadBlock*> blocks;  // null once one has finished
  long arrivals = 0;
};

struct Shape { unsigned blocks, threads, shared_bytes, cluster, is_cooperative; };

struct ThreadBlock {
  unsigned index;
  std::vector<Warp> warps;
  std::vector<unsigned char> shared;  // followed by a guard, which must stay poisoned
  Barrier barriers[kBarriers];
  std::shared_ptr<Cluster> cluster;

  ThreadBlock(unsigned index, int threads, int shared_bytes)
      : index(index), warps(threads / kLanes), shared(shared_bytes + kGuardBytes, kPoison) {}
  bool finished() const { return std::ranges::all_of(warps, [](auto& w) { return w.all(State::finished); }); }
};

struct Failure { std::string what; };

inline Index3 thread_index, block_index, block_size, grid_size;
inline ThreadBlock* block;
inline size_t shared_bytes;
inline long turns_without_progress, polls_without_progress;
inline std::string failure;

inline Warp& warp() { return block->warps[thread_index.x / kLanes]; }
inline Thread& self() { return warp().lanes[thread_index.x % kLanes]; }

void suspend(State state);

// Ends the launch from inside a thread.
inline void require(bool condition, const char* otherwise) {
  if (condition) return;
  failure = otherwise;
  suspend(State::finished);
}

// Throws Failure.
void run_grid(const Shape& shape, unsigned seed, std::function<void()> body);

// Every lane's value. Two sets of slots alternate, since a lane can be one exchange ahead of another.
template <class T> const T* gather_from_warp(const T& value) {
  static_assert(sizeof(T) <= kExchangeBytes);
  T* values = reinterpret_cast<T*>(warp().exchanged[self().exchanges++ % 2]);
  values[thread_index.x % kLanes] = value;
  suspend(State::at_warp_barrier);
  return values;
}

inline void arrive(int barrier, int threads, bool wait) {
  self().barrier = barrier, self().barrier_threads = threads, self().waits_at_barrier = wait;
  suspend(State::at_block_barrier);
}

}  // namespace host
