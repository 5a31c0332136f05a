// The QR factorisation of a matrix of up to 32 rows and columns, and its Q. A lane keeps a column, so only the making
// of a reflector needs sums over lanes.
#include "_kernels/lanes.cuh"
#include "_kernels/lines.cuh"
#include "_ops/geqrf/reflector.cuh"

struct SmallQr {
  FIELDS_OF(SmallQr, a, r, q, tau, batch);
};

struct Scratch {
  Line column;
  Line reflectors[kWidth];  // with their ones and zeros
  Real taus[kWidth];
  Square square;
};

inline void reflect(Line& column, const Line v, Real tau) {
  Real products[2] = {};
  UNROLLED for (int i = 0; i < kLength; ++i) products[i % 2] = fma(v.at[i], column.at[i], products[i % 2]);
  const Real weight = tau == 0 ? 0 : tau * (products[0] + products[1]);
  UNROLLED for (int i = 0; i < kLength; ++i) column.at[i] = fma(-weight, v.at[i], column.at[i]);
}

// Where `q` does not count, `r` gets the reflectors too, and `tau` is written.
extern "C" __global__ void __launch_bounds__(kThreads) qr_in_warp(const __grid_constant__ SmallQr problem) {
  Scratch& scratch = own_scratch<Scratch>();
  const Index matrix = own_matrix();
  const int own = own_line(), steps = min(problem.a.rows, problem.a.columns);
  const bool exists = matrix < problem.batch, is_packed = problem.q.is_empty();
  pdl_launch_dependents();
  pdl_wait();

  Line column = load_own_row(problem.a.view(matrix).transposed(), exists, scratch.square);
  Real beta = 0;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    if (own == step) scratch.column = column;
    __syncwarp();
    Real entry[] = {step < own && own < problem.a.rows ? scratch.column.at[own] : 0};  // now a lane has a row
    const int exponent = largest_over_lanes(kWidth, scaling_exponent(entry[0]));
    const Real scaled = scaled_by(entry[0], -exponent);
    const Real squares = sum_over_lanes(kWidth, scaled * scaled);
    const Reflector reflector(scratch.column.at[step], squares, exponent);
    reflector.normalise(entry);
    if (own < kLength) scratch.reflectors[step].at[own] = own > step ? entry[0] : own == step;
    if (own == step) beta = reflector.beta, scratch.taus[step] = reflector.tau;
    __syncwarp();
    if (own > step) reflect(column, scratch.reflectors[step], reflector.tau);
  }

  if (own < steps) {
    const Line v = scratch.reflectors[own];
    UNROLLED for (int i = 0; i < kLength; ++i)
      column.at[i] = i < own ? column.at[i] : i == own ? beta : is_packed ? v.at[i] : 0;
    if (is_packed && exists) problem.tau[matrix * steps + own] = scratch.taus[own];
  }
  store_own_row(problem.r.view(matrix).transposed(), exists, column, scratch.square);
  if (is_packed || !problem.q.columns) return;

  UNROLLED for (int i = 0; i < kLength; ++i) column.at[i] = i == own;
#pragma unroll 1
  for (int step = steps - 1; step >= 0; --step)
    if (own >= step) reflect(column, scratch.reflectors[step], scratch.taus[step]);
  store_own_row(problem.q.view(matrix).transposed(), exists, column, scratch.square);
}
