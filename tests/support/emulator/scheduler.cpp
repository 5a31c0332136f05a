// Several thread blocks are resident at once. A turn goes to one warp, which runs until it must wait or
// until it touches a counter, so a missing barrier or flag lets one warp get far ahead of another.
#include <ucontext.h>

#include <random>

namespace host {

static jmp_buf scheduler;
static std::function<void()> kernel;

void suspend(State state) {
  self().state = state;
  if (!_setjmp(self().context)) _longjmp(scheduler, 1);
}

// ucontext only starts a fibre: to switch with it would cost a system call.
[[gnu::noinline]] static void resume() {
  if (_setjmp(scheduler)) return;
  if (std::exchange(self().started, true)) _longjmp(self().context, 1);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = self().stack.get(), .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&start, [] { kernel(), suspend(State::finished); }, 0);
  setcontext(&start);
}

static void reach_barrier(Warp& warp) {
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

static void take_turn(int warp_index, bool lanes_reversed) {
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

static void check_finished_block() {
  const auto guard = block->shared.begin() + shared_bytes;
  if (std::count(guard, block->shared.end(), kPoison) != kGuardBytes) throw Failure{"a write past shared memory"};
  for (const Barrier& barrier : block->barriers)
    if (!barrier.arrived.empty()) throw Failure{"a barrier is left half reached"};
  std::ranges::replace(block->cluster->blocks, block, nullptr);
}

// Clusters start in a random order, since CUDA promises none.
void run_grid(const Shape& shape, unsigned seed, std::function<void()> body) {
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

}  // namespace host
