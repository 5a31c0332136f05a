// The secular equation 1 + sum(weight / (pole - root)) = 0. With SINGULAR, poles and roots count by their squares.
#include "_kernels/real.cuh"

constexpr bool kSingular = SINGULAR;

// Matrices are scaled so that their largest entry has this exponent. What is below kTolerance is dropped: far less than
// a rounding error, but enough to keep every product and quotient in range.
constexpr int kLargestExponent = kIs<float> ? 30 : 100;
constexpr Real kTolerance = kIs<float> ? (kSingular ? 0x1p2 : 0x1p-6) : 0x1p20;
constexpr Real kFar = kIs<float> ? 0x1p45 : 0x1p115;

// One that is deflated lies at kFar, with no weight. A weight is z^2, with the sign of z.
struct alignas(2 * sizeof(Real)) Pole {
  Real at, weight;
};

inline Real gap(Real to, Real from) { return kSingular ? (to - from) * (to + from) : to - from; }

// `add(index, sums)` for each index. They are summed in groups, or the error would grow with the count.
template <int kSums, class Add> auto sums_over(int count, Add add) {
  constexpr int kGroup = 32;
  struct {
    Real at[kSums];
  } totals{};
#pragma unroll 1
  for (int first = 0; first < count; first += kGroup) {
    Real sums[kSums] = {};
    const int end = min(first + kGroup, count);
#pragma unroll 8
    for (int index = first; index < end; ++index) add(index, sums);
    UNROLLED for (int i = 0; i < kSums; ++i) totals.at[i] += sums[i];
  }
  return totals;
}

// A point as the nearest pole and the distance from that, so that its distance from every pole has all its digits.
struct Point {
  Real origin, offset;

  Real from_pole(Real pole) const { return gap(pole, origin) - offset; }

  Real value() const {
    if constexpr (!kSingular) return origin + offset;
    const Real root = sqrt(fma(origin, origin, offset));
    return origin == 0 ? root : origin + offset / (origin + root);
  }
};

// The secular function near a point, times powers of the offset. The origin's term is kept exactly, and one further
// pole stands for all others, with their value and two derivatives. So steps converge cubically, however light the
// origin is and on whichever side the others are.
class Model {
 public:
  Real excess;  // positive if the offset is too long
  Real change, ratio;  // ratio = 1 + change takes the offset to the model's root. Each is accurate where it is small
  Real least_ratio;    // if the offset is too long
  bool is_noise;

  Model(const Pole* poles, int count, Point point) {
    enum { kOwn, kRest, kSize, kSlope, kCurve };
    const auto sums = sums_over<5>(count, [&](int index, Real* sum) {
      const Pole pole = poles[index];
      const bool is_origin = pole.at == point.origin;
      const Real nearness = is_origin ? 0 : point.offset * estimate_reciprocal(point.from_pole(pole.at));
      const Real term = fabs(pole.weight) * nearness, slope = term * nearness;
      if (is_origin) sum[kOwn] += fabs(pole.weight);
      sum[kRest] += term, sum[kSize] += fabs(term), sum[kSlope] += slope, sum[kCurve] += slope * nearness;
    });
    Real own = sums.at[kOwn], rest = point.offset + sums.at[kRest], slope = sums.at[kSlope];
    excess = rest - own, least_ratio = own * estimate_reciprocal(2 * rest);
    is_noise = fabs(excess) <= kEps * (fabs(point.offset) + own + sums.at[kSize]);

    const Real bend = slope > kEps * kEps * own ? fmax(sums.at[kCurve] * estimate_reciprocal(slope), Real(-1)) : 0;
    const Real unit = estimate_reciprocal(fabs(rest) + slope + own);
    own *= unit, rest *= unit, slope *= unit;
    const Real a = slope - bend * rest, b = (1 + bend) * rest - slope + bend * own, c = (1 + bend) * own;
    const Real root = sqrt(b * b + 4 * a * c);  // of a y^2 + b y = c
    change = -2 * excess * unit * estimate_reciprocal(slope + own + excess * unit * (1 - bend) + root);
    ratio = b > 0 ? 2 * c * estimate_reciprocal(b + root) : (root - b) * estimate_reciprocal(2 * a);
  }

 private:
  static constexpr Real kEps = kIs<float> ? 0x1p-23 : 0x1p-52;
};

// The one between two neighbouring poles. Above the last pole, it is at most the sum of all weights away.
inline Point secular_root(const Pole* poles, int count, Real lower, Real upper, Real all_weights) {
  constexpr Real kLastChange = kIs<float> ? 0x1p-8 : 0x1p-18;  // its cube is a rounding error
  // Later passes bisect in turn. Those alone are enough for every bit of the offset, so the loop never just runs out.
  constexpr int kFreePasses = 8, kMostPasses = kFreePasses + 2 * (8 * sizeof(Real) + 2);
  Point point{lower, upper == kFar ? all_weights : gap(upper, lower) / 2};
  Real least = 0, most = point.offset;
#pragma unroll 1
  for (int pass = 0; pass < kMostPasses; ++pass) {
    const Model model(poles, count, point);
    if (fabs(model.change) < kLastChange) return {point.origin, fma(point.offset, model.change, point.offset)};
    if (model.is_noise) break;
    if (pass == 0 && model.excess < 0 && upper != kFar) {
      point = {upper, -most * (1 < model.ratio && model.ratio < 2 ? 2 - model.ratio : Real(0.25))};
      continue;
    }
    const Real length = fabs(point.offset), next = length * model.ratio;
    if (model.excess > 0) most = length, least = fmax(least, length * model.least_ratio);
    else least = length;
    const bool is_trusted = least < next && next < most && (pass < kFreePasses || pass % 2);
    point.offset = copysign(is_trusted ? next : sqrt(least) * sqrt(most), point.offset);
  }
  return point;
}
