// CUDA's built-ins and the package's ptx.cuh, for g++.
#include <bit>
#include <cmath>
#include <cstdint>
#include <map>
#include <vector>

#include "scheduler.h"

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define threadIdx host::thread_index
#define blockIdx host::block_index
#define blockDim host::block_size
#define gridDim host::grid_size

struct alignas(16) uint4 { unsigned x, y, z, w; };
using std::exp, std::fabs, std::fma, std::fmax, std::fmin, std::frexp, std::ldexp, std::log, std::sqrt;
using std::copysign, std::max, std::min, std::rint;

inline void __syncthreads() { host::arrive(0, blockDim.x, true); }
inline void __syncwarp() { host::suspend(host::State::at_warp_barrier); }
template <class T> T __shfl_sync(unsigned, T value, int source, int width = 32) {
  return host::gather_from_warp(value)[threadIdx.x % 32 / width * width + source % width];
}

inline unsigned __ballot_sync(unsigned, bool value) {
  const bool* votes = host::gather_from_warp(value);
  unsigned mask = 0;
  for (int lane = 0; lane < 32; ++lane) mask |= unsigned(votes[lane]) << lane;
  return mask;
}
inline unsigned __reduce_max_sync(unsigned, unsigned value) {
  const unsigned* values = host::gather_from_warp(value);
  return *std::max_element(values, values + 32);
}
inline unsigned __reduce_min_sync(unsigned lanes, unsigned value) { return ~__reduce_max_sync(lanes, ~value); }
inline bool __all_sync(unsigned lanes, bool value) { return __ballot_sync(lanes, value) == lanes; }
inline unsigned __match_any_sync(unsigned, int value) {
  const int* values = host::gather_from_warp(value);
  unsigned mask = 0;
  for (int lane = 0; lane < 32; ++lane) mask |= unsigned(values[lane] == value) << lane;
  return mask;
}
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __nanosleep(unsigned) {}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= ((uint64_t(high) << 32 | low) >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }

template <class T> T* aligned(T* address) {
  host::require(uintptr_t(address) % sizeof(T) == 0, "a misaligned address");
  return address;
}
template <class T> void __stcs(T* address, T value) { *aligned(address) = value; }

inline int __float_as_int(float x) { return std::bit_cast<int>(x); }
inline float __int_as_float(int x) { return std::bit_cast<float>(x); }
inline long long __double_as_longlong(double x) { return std::bit_cast<long long>(x); }
inline double __longlong_as_double(long long x) { return std::bit_cast<double>(x); }
inline int atomicAdd(int* address, int value) { return std::exchange(*address, *address + value); }
inline int atomicMin(int* address, int value) { return std::exchange(*address, min(*address, value)); }
inline int atomicMax(int* address, int value) { return std::exchange(*address, max(*address, value)); }
template <class T> T rsqrt(T x) { return 1 / std::sqrt((long double)x); }

template <class T> T& shared_memory() {
  host::require(sizeof(T) <= host::shared_bytes, "the launch has too little shared memory");
  return *reinterpret_cast<T*>(host::block->shared.data());
}

namespace host {

inline std::map<const void*, std::vector<std::function<int()>>> copies_for_barrier;

struct HalfPair { _Float16 x, y; };

// A tensor core's sum: each term is cut 25 bits below the largest one's leading bit, and the total toward zero.
template <class T, int kCount> float truncating_sum(const T (&terms)[kCount]) {
  double largest = 0, plain = 0, total = 0;
  for (double term : terms) largest = max(largest, std::abs(term)), plain += term;
  if (largest == 0 || !std::isfinite(plain)) return plain;
  const double unit = std::bit_cast<double>(std::bit_cast<uint64_t>(largest) >> 52 << 52) * 0x1p-25, scale = 1 / unit;
  for (double term : terms) total += int(term * scale);
  if (std::abs(total * unit) < 0x1p-126) return std::trunc(total * unit * 0x1p149) * 0x1p-149;
  return std::bit_cast<double>(std::bit_cast<uint64_t>(total * unit) >> 29 << 29);
}

template <class T> struct Fragments { T a[2][4], b[4]; };

// Calls `finish(c, a, b)` for each of this lane's sums, with the 16 entries of its two rows.
template <class T, class Finish> void for_each_sum(T* const (&sums)[4], const Fragments<T>& own, Finish finish) {
  const Fragments<T>* lanes = gather_from_warp(own);
  for (int e = 0; e < 4; ++e) {
    const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + e % 2;
    T a[16], b[16];
    for (int q = 0; q < 4; ++q) {
      memcpy(a + 4 * q, lanes[4 * row + q].a[e / 2], sizeof own.b);
      memcpy(b + 4 * q, lanes[4 * column + q].b, sizeof own.b);
    }
    finish(*sums[e], a, b);
  }
}

inline float as_tf32(float x) { return __int_as_float(__float_as_int(x) & ~0x1fff); }

}  // namespace host

#define __expf expf

template <class T, int kCount> struct Run;
struct Half;
struct BFloat16;
struct E4M3;
struct E5M2;

template <class T> T* aligned_as(void* address) {
  host::require(uintptr_t(address) % alignof(T) == 0, "a misaligned address");
  return static_cast<T*>(address);
}

namespace host {

struct Format {
  int exponent_bits, fraction_bits;
  float largest;
  bool saturates, has_infinity;

  int bias() const { return (1 << exponent_bits - 1) - 1; }
  unsigned sign() const { return 1u << exponent_bits + fraction_bits; }
  unsigned infinity() const { return sign() - (1u << fraction_bits); }

  float value_of(unsigned bits) const {
    const unsigned size = bits & ~sign(), exponent = size >> fraction_bits, fraction = size % (1u << fraction_bits);
    float value = std::ldexp(fraction + (exponent ? 1 << fraction_bits : 0), max<int>(exponent, 1) - bias() - fraction_bits);
    if (!(value <= largest)) value = has_infinity && size == infinity() ? INFINITY : NAN;
    return bits & sign() ? -value : value;
  }

  unsigned bits_of(float x) const {
    if (std::isnan(x)) return sign() - 1;
    const double size = min<double>(std::abs(x), saturates ? largest : 2. * largest);
    const int exponent = size == 0 ? 1 - bias() : max(std::ilogb(size), 1 - bias());
    const unsigned units = std::nearbyint(std::ldexp(size, fraction_bits - exponent));
    const unsigned bits = (exponent + bias() - 1 << fraction_bits) + units;
    return (saturates ? bits : min(bits, infinity())) | (std::signbit(x) ? sign() : 0);
  }
};

inline Format format_of(const Half*) { return {5, 10, 65504, false, true}; }
inline Format format_of(const BFloat16*) { return {8, 7, 0x1.fep127f, false, true}; }
inline Format format_of(const E4M3*) { return {4, 3, 448, true, false}; }
inline Format format_of(const E5M2*) { return {5, 2, 57344, true, true}; }

}  // namespace host

template <class T> requires std::is_class_v<T> float widen(T x) {
  static const auto table = [] {
    std::vector<float> values(1 << 8 * sizeof(T));
    for (unsigned bits = 0; bits < values.size(); ++bits) values[bits] = host::format_of((T*)nullptr).value_of(bits);
    return values;
  }();
  return table[x.bits];
}

template <class T> void narrow(Run<T, 2>& to, float x, float y) {
  to.at[0].bits = host::format_of(to.at).bits_of(x), to.at[1].bits = host::format_of(to.at).bits_of(y);
}

inline float quotient(float x, float y) { return x / y; }

inline void split_pair(float x, float y, unsigned& high, unsigned& low) {
  const host::HalfPair rounded{_Float16(x), _Float16(y)};
  high = std::bit_cast<unsigned>(rounded);
  low = std::bit_cast<unsigned>(
      host::HalfPair{_Float16((x - float(rounded.x)) * 2048), _Float16((y - float(rounded.y)) * 2048)});
}

inline unsigned shrink_pair(unsigned pair) {
  const auto [x, y] = std::bit_cast<host::HalfPair>(pair);
  return std::bit_cast<unsigned>(host::HalfPair{_Float16(float(x) / 2048), _Float16(float(y) / 2048)});
}

inline void widen_pair(unsigned pair, float& x, float& y) {
  x = std::bit_cast<host::HalfPair>(pair).x, y = std::bit_cast<host::HalfPair>(pair).y;
}

inline void ldmatrix_x4(unsigned& first, unsigned& second, unsigned& third, unsigned& fourth,
                               const unsigned* own) {
  const unsigned* const* rows = host::gather_from_warp(own);
  const int lane = threadIdx.x % 32;
  auto word = [&](int i) { return rows[8 * i + lane / 4][lane % 4]; };
  first = word(0), second = word(1), third = word(2), fourth = word(3);
}

template <class Entry = Half>
void mma(float& c0, float& c1, float& c2, float& c3,
         const unsigned (&top)[2], const unsigned (&bottom)[2], const unsigned (&b)[2]) {
  host::Fragments<float> own;
  for (int k = 0; k < 4; ++k) {
    const auto entry = [k](auto& pairs) { return widen(std::bit_cast<Run<Entry, 4>>(pairs).at[k]); };
    own.a[0][k] = entry(top), own.a[1][k] = entry(bottom), own.b[k] = entry(b);
  }
  host::for_each_sum<float>({&c0, &c1, &c2, &c3}, own, [](float& c, const float* a, const float* b) {
    float terms[17] = {c};
    for (int k = 0; k < 16; ++k) terms[k + 1] = a[k] * b[k];
    c = host::truncating_sum(terms);
  });
}

inline void mma(float& c0, float& c1, float& c2, float& c3,
                const float (&top)[2], const float (&bottom)[2], const float (&b)[2]) {
  const auto cut = host::as_tf32;
  const host::Fragments<float> own = {
      {{cut(top[0]), cut(top[1])}, {cut(bottom[0]), cut(bottom[1])}}, {cut(b[0]), cut(b[1])}};
  host::for_each_sum<float>({&c0, &c1, &c2, &c3}, own, [](float& c, const float* a, const float* b) {
    double terms[9] = {c};
    for (int k = 0; k < 8; ++k) terms[k + 1] = double(a[k / 2 * 4 + k % 2]) * b[k / 2 * 4 + k % 2];
    c = host::truncating_sum(terms);
  });
}

inline void mma(double& c0, double& c1, double& c2, double& c3,
                const double (&top)[4], const double (&bottom)[4], const double (&b)[4]) {
  host::Fragments<double> own;
  for (int k = 0; k < 4; ++k) own.a[0][k] = top[k], own.a[1][k] = bottom[k], own.b[k] = b[k];
  host::for_each_sum<double>({&c0, &c1, &c2, &c3}, own, [](double& c, const double* a, const double* b) {
    for (int k = 0; k < 16; ++k) c = fma(a[k], b[k], c);
  });
}

// The last bit is wrong half of the time.
inline float estimate_reciprocal(float x) { return __int_as_float(__float_as_int(1 / x) & ~1); }
inline double estimate_reciprocal(double x) { return __longlong_as_double(__double_as_longlong(1 / x) & ~1); }

inline float estimate_rsqrt(float x) { return rsqrt(std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.f, x) : x); }

// The instruction reads and writes only the upper 32 bits.
inline double estimate_rsqrt(double x) {
  const double exact = rsqrt(std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0., x) : x);
  return std::bit_cast<double>(std::bit_cast<uint64_t>(exact) >> 32 << 32);
}

template <int kFirst> void bar_sync(int warps, int offset = 0) { host::arrive(kFirst + offset, 32 * warps, true); }
template <int kFirst> void bar_arrive(int warps, int offset = 0) { host::arrive(kFirst + offset, 32 * warps, false); }

template <class T> T load_relaxed(const T* address) {
  host::require(++host::polls_without_progress < host::kMaxPollsWithoutProgress, "the kernel hangs");
  host::suspend(host::State::yielded);
  return *address;
}

// Others get their turn at once, so that they see what has not been written yet.
template <class T> void store_relaxed(T* address, T value) {
  *address = value, host::polls_without_progress = 0;
  host::suspend(host::State::yielded);
}

inline int load_acquire(const int* address) { return load_relaxed(address); }
inline void store_release(int* address, int value) { store_relaxed(address, value); }

// The destination is poisoned at once and filled as late as is allowed. The source is read at once.
inline std::function<int()> copy_for_later(void* to, const void* from, int bytes) {
  memset(to, host::kPoison, bytes);
  return [=, read = std::string((const char*)from, bytes)] { return memcpy(to, read.data(), bytes), bytes; };
}

template <class T> void cp_async(void* to, const T* from) {
  host::self().async_copies.push_back(copy_for_later(aligned((T*)to), aligned(from), sizeof(T)));
}

template <class T> void cp_async_or_zero(void* to, const T* from, bool is_read) {
  const T zero{};
  cp_async(to, is_read ? from : &zero);
}

inline void cp_async_bytes(void* to, const uint4* from, int bytes) {
  uint4 filled{};
  memcpy(&filled, aligned(from), bytes);
  cp_async(to, &filled);
}

inline void cp_async_commit_group() {
  host::self().copy_groups.push_back(std::exchange(host::self().async_copies, {}));
}

template <int kGroups> void cp_async_wait_group() {
  for (auto& groups = host::self().copy_groups; groups.size() > kGroups; groups.pop_front())
    for (auto& land : groups.front()) land();
}

inline void cp_async_wait_all() { cp_async_commit_group(), cp_async_wait_group<0>(); }

inline void prefetch_to_l2(const void*) {}
inline void fence_proxy_async_global() {}
inline void fence_proxy_async_shared() {}
inline void pdl_wait() {}
inline void pdl_launch_dependents() {}

inline void cluster_sync() {
  __syncthreads();
  host::Cluster& cluster = *host::block->cluster;
  const long size = cluster.blocks.size();
  if (threadIdx.x == 0)
    for (const long awaited = (cluster.arrivals++ / size + 1) * size; cluster.arrivals < awaited;)
      host::suspend(host::State::yielded);
  __syncthreads();
}

struct alignas(8) Mbarrier {
  unsigned char phase, threads, missing_threads;
  int missing_bytes;

  void init(int count) {
    *this = {0, (unsigned char)count, (unsigned char)count, 0};
    host::copies_for_barrier.erase(this);
  }
  void arrive() {
    host::require(missing_threads-- > 0, "too many threads arrive at a barrier");
    end_phase_if_complete();
    host::turns_without_progress = host::polls_without_progress = 0;
    host::suspend(host::State::yielded);
  }
  void arrive_expect_tx(int bytes) { missing_bytes += bytes, arrive(); }
  bool test_wait(int asked) const { return phase % 2 != (asked & 1); }
  void wait(int awaited) {
    while (!test_wait(awaited)) {
      host::suspend(host::State::yielded);
      for (auto& land : std::exchange(host::copies_for_barrier[this], {}))
        missing_bytes -= land(), end_phase_if_complete();
    }
  }

  void cp_async_bulk(void* to, const void* from, int bytes) {
    __syncwarp();
    if (threadIdx.x % 32 > 0) return;
    missing_bytes += bytes;
    host::copies_for_barrier[this].push_back(copy_for_later(aligned((uint4*)to), aligned((const uint4*)from), bytes));
  }
  void wait_for_cluster(int awaited) { wait(awaited); }
  void st_async(int rank, uint4* to, uint4 word) {
    host::ThreadBlock* peer = host::block->cluster->blocks.at(rank);
    host::require(peer, "a store to a thread block that has finished");
    const auto in_peer = [&](void* own) { return &peer->shared[(unsigned char*)own - host::block->shared.data()]; };
    host::copies_for_barrier[in_peer(this)].push_back(copy_for_later(in_peer(aligned(to)), &word, sizeof word));
  }
  void end_phase_if_complete() {
    if (missing_threads == 0 && missing_bytes == 0) ++phase, missing_threads = threads;
  }
};

// What Python calls. Returns what went wrong, or null.
template <class Arguments>
const char* launch_on_host(void (*entry)(Arguments), const host::Shape& shape, unsigned seed,
                           const int64_t* fields, size_t field_count) {
  if (field_count * sizeof *fields != sizeof(Arguments)) return "the fields do not fill the kernel's argument";
  try {
    Arguments arguments;
    memcpy(&arguments, fields, sizeof arguments);
    host::run_grid(shape, seed, [&] { entry(arguments); });
    return nullptr;
  } catch (const host::Failure& failure) {
    static std::string message;
    return (message = failure.what).c_str();
  }
}
