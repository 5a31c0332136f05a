// How thread blocks of one launch share out tasks and wait for each other.
//
// Tasks are numbered so that each depends only on lower numbers, and a thread block draws its number
// when it starts. So it only ever waits for blocks that are already running, whatever else fills the GPU.
#include "_tiles/real.cuh"

// Zero at launch, and only ever raised. Each has a cache line to itself.
struct Counter {
  int value, padding[31];
};

// Every thread gets the thread block's ticket. `mailbox` is in shared memory.
inline int draw_ticket(Counter& tickets, int& mailbox) {
  if (threadIdx.x == 0) mailbox = atomicAdd(&tickets.value, 1);
  __syncthreads();
  return uniform(mailbox);
}

// Raises a counter once all threads' earlier writes are visible. Only `announcer` waits for that.
inline void announce(Counter& counter, int value, unsigned announcer = 0) {
  __syncthreads();
  if (threadIdx.x == announcer) store_release(&counter.value, value);
}

// A thread block's view of one counter.
struct Watch {
  const Counter* counter;
  int seen = 0;
};

// Waits until both counters have reached their targets. It is always a barrier.
// `mailbox` is two integers of shared memory.
inline void await_both(Watch& first, int first_target, Watch& second, int second_target, int* mailbox) {
  __syncthreads();
  if (first.seen >= first_target && second.seen >= second_target) return;
  if (threadIdx.x < 2) {
    const Counter* counter = threadIdx.x == 0 ? first.counter : second.counter;
    const int target = threadIdx.x == 0 ? first_target : second_target;
    int seen;
    do seen = load_acquire(&counter->value);
    while (seen < target);
    mailbox[threadIdx.x] = seen;
  }
  __syncthreads();
  first.seen = uniform(mailbox[0]);
  second.seen = uniform(mailbox[1]);
}
