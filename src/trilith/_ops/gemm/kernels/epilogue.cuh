// The CUDA kernels' operands in a batch, and the epilogue. It computes what epilogue.py does.
#include "_kernels/ptx.cuh"

using Scalar = SCALAR;  // the epilogue's arithmetic

inline Scalar widen(float x) { return x; }
inline Scalar widen(double x) { return x; }
inline void narrow(Run<Scalar, 2>& to, Scalar x, Scalar y) { to = {x, y}; }

// One matrix of a batch, with its place along each axis, innermost first.
struct Member {
  unsigned index, along[BATCH_AXES];
};

// The kinds of operand.
struct Absent {
  static constexpr bool kIsGiven = false;
  using Entry = float;
  Index unused;

  Absent of(const Member&) const { return {}; }
  Scalar at(int, int) const { return 0; }
  template <int kCount> Run<float, kCount> load(Index, int, int) const { return {}; }
};

struct Number {
  static constexpr bool kIsGiven = true;
  double value;

  Number of(const Member&) const { return *this; }
  Scalar at(int, int) const { return value; }
};

// If dense, its rows are contiguous and aligned, and made of whole runs.
template <class T, bool kDense = false> struct MatrixTerm {
  static constexpr bool kIsGiven = true, kIsDense = kDense;
  using Entry = T;
  T* data;
  Index row_stride, column_stride;
  const Index* offsets;  // for matrices that lie anywhere
  Index offset_unit, batch_strides[BATCH_AXES];

  MatrixTerm of(const Member& member) const {
    MatrixTerm one = *this;
    if (IS_LISTED && offsets) one.data += offsets[member.index] * offset_unit;
    UNROLLED for (int axis = 0; axis < BATCH_AXES; ++axis) one.data += member.along[axis] * batch_strides[axis];
    return one;
  }

  Index offset_of(Index row, int column) const { return row * row_stride + (kIsDense ? 1 : column_stride) * column; }
  Scalar at(int row, int column) const { return widen(data[offset_of(row, column)]); }

  // Past the last of `columns`, any entry will do.
  template <int kCount> Run<T, kCount> load(Index row, int first, int columns) const {
    Run<T, kCount> run;
    if constexpr (kIsDense) run = *aligned_as<decltype(run)>(data + offset_of(row, min(first, columns - kCount)));
    else for (int i = 0; i < kCount; ++i) run.at[i] = data[offset_of(row, min(first + i, columns - 1))];
    return run;
  }
};

enum class Activation { none, relu, gelu_tanh, silu };

constexpr Activation kActivation = Activation::ACTIVATION;

inline double quotient(double x, double y) { return x / y; }
inline float exponential(float x) { return __expf(x); }
inline double exponential(double x) { return exp(x); }

inline Scalar activated(Scalar x) {
  constexpr Scalar kGeluSlope = 1.5957691216057308, kGeluCubic = 0.044715;
  if (kActivation == Activation::relu) return x < 0 ? 0 : x;  // keeps NaN
  if (kActivation == Activation::silu) return quotient(x, 1 + exponential(-x));
  if (kActivation == Activation::gelu_tanh)
    return quotient(x, 1 + exponential(-x * kGeluSlope * (1 + x * x * kGeluCubic)));
  return x;
}

// What comes before the activation.
inline Scalar scaled_and_biased(Scalar sum, Scalar alpha, Scalar row_scale, Scalar column_scale, Scalar bias) {
  if (ALPHA::kIsGiven) sum *= alpha;
  if (ROW_SCALE::kIsGiven) sum *= row_scale;
  if (COLUMN_SCALE::kIsGiven) sum *= column_scale;
  return BIAS::kIsGiven ? sum + bias : sum;
}

// What comes after it. A zero alpha or beta leaves out what it multiplies, even NaN.
inline Scalar gated_and_added(Scalar value, Scalar gate, Scalar alpha, Scalar beta, Scalar addend, Scalar out_scale) {
  if (GATE::kIsGiven) value *= gate;
  if (BETA::kIsGiven) addend = beta == 0 ? 0 : addend * beta;
  if (ALPHA::kIsGiven && alpha == 0) value = addend;
  else if (ADDEND::kIsGiven) value += addend;
  return OUT_SCALE::kIsGiven ? quotient(value, out_scale) : value;
}

struct CudaEpilogue {
  FIELDS_OF(CudaEpilogue, alpha, row_scale, column_scale, bias, gate, beta, addend, out_scale, out);

  CudaEpilogue of(const Member& m) const {
    return {alpha.of(m), row_scale.of(m), column_scale.of(m), bias.of(m), gate.of(m),
            beta.of(m),  addend.of(m),    out_scale.of(m),    out.of(m)};
  }

  // The result's entry in row i and column j, unless the activation is gated. Under vmap, each row may be a member
  // of the batch, with scalars of its own.
  Scalar result_at(int i, int j, Scalar sum) const {
    const Scalar factor = alpha.at(i, 0);
    const Scalar value = scaled_and_biased(sum, factor, row_scale.at(i, j), column_scale.at(i, j), bias.at(i, j));
    return gated_and_added(activated(value), gate.at(i, j), factor, beta.at(i, 0), addend.at(i, j), out_scale.at(i, 0));
  }
};

inline Run<OUT::Entry, 2> narrowed(Scalar x, Scalar y) {
  Run<OUT::Entry, 2> pair;
  narrow(pair, x, y);
  return pair;
}
