// What the strided kernels are told: out = epilogue(a @ b^T), for a of rows x depth and b of columns x depth.
#include "_ops/gemm/kernels/epilogue.cuh"

// Division of a number below 2^31, by a product and a shift.
struct Divisor {
  FIELDS_OF(Divisor, value, multiplier, shift);

  // Returns the remainder, and leaves the quotient.
  int take_from(unsigned& number) const {
    const unsigned dividend = number;
    number = static_cast<unsigned long long>(dividend) * unsigned(multiplier) >> unsigned(shift);
    return dividend - number * unsigned(value);
  }
};

using Entry = ENTRY;
using Factor = MatrixTerm<Entry>;
using Axes = Divisor[BATCH_AXES];

// A triangle is 1 for the lower, -1 for the upper, and 0 for a whole matrix.
inline bool in_triangle(int row, int column, int triangle) { return triangle * (row - column) >= 0; }

struct SplitK { FIELDS_OF(SplitK, part_depth, part_stride); };

struct CudaProblem {
  FIELDS_OF(CudaProblem, a, b, epilogue, rows, columns, depth, a_triangle, out_triangle, axes, members, split_k);

  Member member_at(unsigned index) const {
    Member member = {index};
    UNROLLED for (int axis = 0; axis < BATCH_AXES - 1; ++axis) member.along[axis] = axes[axis].take_from(index);
    member.along[BATCH_AXES - 1] = index;
    return member;
  }

  // With split-K, each part has an `out` of its own.
  CudaEpilogue epilogue_of(const Member& member, int part) const {
    CudaEpilogue own = epilogue.of(member);
    own.out.data += part * split_k.part_stride;
    return own;
  }
};
