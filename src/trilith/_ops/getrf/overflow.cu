// Makes NaN of the pivots that have overflowed. A thread takes one.
#include "_ops/getrf/overflow.cuh"

struct Pivots { FIELDS_OF(Pivots, a, lu, batch); };

extern "C" __global__ void mark_overflows(const __grid_constant__ Pivots pivots) {
  const Index task = Index(blockIdx.x) * blockDim.x + threadIdx.x, matrix = task / pivots.a.columns;
  const int column = task - matrix * pivots.a.columns;
  pdl_wait();
  pdl_launch_dependents();
  if (matrix >= pivots.batch) return;
  mark_overflow(*pivots.lu.view(matrix).address(column, column), pivots.a.view(matrix), column);
}
