// Zeroes a launch's counters. Unlike a memset, it lets that launch start meanwhile.
#include "_tiles/progress.cuh"

struct Counters {
  Counter* first;
  Index count;
};

extern "C" __global__ void clear_counters(const Counters counters) {
  const Index index = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  invite_later_work();
  await_earlier_work();
  if (index < counters.count) counters.first[index].value = 0;
}
