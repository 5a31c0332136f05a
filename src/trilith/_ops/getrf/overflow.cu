// Makes NaN of the pivots that have overflowed. A thread takes one.
#include "_ops/getrf/overflow.cuh"

struct Pivots { FIELDS_OF(Pivots, a, lu, batch); };

extern "C" __global__ void mark_overflows(const __grid_constant__ Pivots pivots) {
  const Index task = Index(blockIdx.x) * blockDim.x + threadIdx.x, matrix = task / pivots.a.columns;
  const int column = task - matrix * pivots.a.columns;
  pdl_wait();
  pdl_launch_dependents();
  if (matrix >= pivots.batch) return;
  const View lu = pivots.lu.view(matrix);
  const int last = pivots.a.columns - 1;
  mark_overflow(*lu.address(column, column), *lu.address(last, last), pivots.a.view(matrix), column);
}
