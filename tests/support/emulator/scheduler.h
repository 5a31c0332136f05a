// A GPU's threads as fibres on one CPU thread, run in an order that a seed picks.
//
// Several thread blocks are resident at once. A turn goes to one warp, which runs until it must wait or
// until it touches a counter, so a missing barrier or flag lets one warp get far ahead of another.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <random>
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
inline jmp_buf scheduler;
inline std::function<void()> kernel;

inline Warp& warp() { return block->warps[thread_index.x / kLanes]; }
inline Thread& self() { return warp().lanes[thread_index.x % kLanes]; }

inline void suspend(State state) {
  self().state = state;
  if (!_setjmp(self().context)) _longjmp(scheduler, 1);
}

// Ends the launch from inside a thread.
inline void require(bool condition, const char* otherwise) {
  if (condition) return;
  failure = otherwise;
  suspend(State::finished);
}

// ucontext only starts a fibre: to switch with it would cost a system call.
[[gnu::noinline]] inline void resume() {
  if (_setjmp(scheduler)) return;
  if (std::exchange(self().started, true)) _longjmp(self().context, 1);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = self().stack.get(), .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&start, [] { kernel(), suspend(State::finished); }, 0);
  setcontext(&start);
}

inline void reach_barrier(Warp& warp) {
  const Thread& first = warp.lanes[0];
  Barrier& barrier = block->barriers[first.barrier];
  if (!barrier.arrived.empty() && barrier.expected_threads != first.barrier_threads)
    throw Failure{"warps disagree about a barrier's size"};
  if (std::ranges::count(barrier.arrived, &warp)) throw Failure{"a warp arrives twice at one barrier"};
  barrier.expected_threads = first.barrier_threads;
  barrier.arrived.push_back(&warp);
  if (first.waits_at_barrier) warp.blocked = true, barrier.waiting.push_back(&warp);
  else warp.release();
  if (int(barrier.arrived.size()) * kLanes < barrier.expected_threads) return;
  for (Warp* waiting : barrier.waiting) waiting->release();
  barrier = {};
}

inline void take_turn(int warp_index, bool lanes_reversed) {
  Warp& warp = block->warps[warp_index];
  while (!warp.blocked && !warp.all(State::finished)) {
    for (int i = 0; i < kLanes; ++i) {
      thread_index.x = warp_index * kLanes + (lanes_reversed ? kLanes - 1 - i : i);
      if (self().state == State::ready || self().state == State::yielded) resume();
      if (!failure.empty()) throw Failure{std::exchange(failure, "")};
    }
    if (warp.any(State::yielded)) return;
    turns_without_progress = 0;
    if (warp.all(State::at_warp_barrier)) warp.release();
    else if (warp.all(State::at_block_barrier)) reach_barrier(warp);
    else if (!warp.all(State::finished)) throw Failure{"a warp's lanes wait at different barriers"};
  }
}

inline void check_finished_block() {
  const auto guard = block->shared.begin() + shared_bytes;
  if (std::count(guard, block->shared.end(), kPoison) != kGuardBytes) throw Failure{"a write past shared memory"};
  for (const Barrier& barrier : block->barriers)
    if (!barrier.arrived.empty()) throw Failure{"a barrier is left half reached"};
  std::ranges::replace(block->cluster->blocks, block, nullptr);
}

// Throws Failure. Clusters start in a random order, since CUDA promises none.
inline void run_grid(const Shape& shape, unsigned seed, std::function<void()> body) {
  kernel = body, grid_size.x = shape.blocks, block_size.x = shape.threads, shared_bytes = shape.shared_bytes;
  turns_without_progress = polls_without_progress = 0;
  std::mt19937 random(seed);
  std::vector<unsigned> waiting(shape.blocks / shape.cluster);
  for (unsigned i = 0; i < waiting.size(); ++i) waiting[i] = i;
  std::ranges::shuffle(waiting, random);

  // A lone block must never wait for a later one.
  const size_t capacity = shape.is_cooperative ? shape.blocks : seed % 4 == 0 ? 1 : 12;
  std::vector<std::unique_ptr<ThreadBlock>> resident;
  while (!waiting.empty() || !resident.empty()) {
    for (; !waiting.empty() && resident.size() < capacity; waiting.pop_back())
      for (const auto cluster = std::make_shared<Cluster>(); cluster->blocks.size() < shape.cluster;) {
        const unsigned index = waiting.back() * shape.cluster + cluster->blocks.size();
        cluster->blocks.push_back(resident.emplace_back(new ThreadBlock(index, shape.threads, shared_bytes)).get());
        resident.back()->cluster = cluster;
      }
    const auto chosen = resident.begin() + random() % resident.size();
    block = chosen->get(), block_index.x = block->index;
    // Bursts of uneven length let one block overtake another.
    for (int turns = 1 << random() % 7; turns > 0; --turns) take_turn(random() % block->warps.size(), random() % 2);
    if (block->finished()) check_finished_block(), resident.erase(chosen);
    if (++turns_without_progress > kMaxTurnsWithoutProgress) throw Failure{"the kernel hangs"};
  }
}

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
