// The package's ptx_sm90.cuh, for g++. Copies and products happen as late as is allowed, and nothing is swizzled.
#include <array>

#include "primitives.h"

inline void stmatrix_x4(uint4* own, unsigned first, unsigned second, unsigned third, unsigned fourth) {
  uint4* const* rows = host::gather_from_warp(own);
  const unsigned lane = threadIdx.x % 32, words[] = {first, second, third, fourth};
  for (int i = 0; i < 4; ++i) ((unsigned*)rows[8 * i + lane / 4])[lane % 4] = words[i];
}

template <int kCount> void setmaxnreg_dec() {}
template <int kCount> void setmaxnreg_inc() {}
template <class T> void fence_operand(T&) {}

// The fields are those that the emulator's Python side writes.
struct alignas(64) TensorMap {
  const char* data;
  long entry_bytes, shape[3], strides[3], tile[3], unused[5];

  void prefetch() const {}

  void tma_load(void* to, int outer, int middle, int inner, Mbarrier& barrier) const {
    const long line_bytes = tile[2] * entry_bytes, bytes = tile[0] * tile[1] * line_bytes;
    host::require(((unsigned char*)to - host::block->shared.data()) % 1024 == 0, "a tile is not aligned to eight lines");
    memset(to, host::kPoison, bytes);
    host::copies_for_barrier[&barrier].push_back([=, *this] {
      memset(to, 0, bytes);
      for (long line = 0; line < tile[0] * tile[1]; ++line) {
        const long i = outer + line / tile[1], j = middle + line % tile[1], count = min(tile[2], shape[2] - inner);
        if (i >= shape[0] || j >= shape[1] || count <= 0) continue;
        const char* from = data + (i * strides[0] + j * strides[1] + inner) * entry_bytes;
        memcpy((char*)to + line * line_bytes, from, count * entry_bytes);
      }
      return bytes;
    });
  }
};

inline void wgmma_fence() {}
inline void wgmma_commit_group() { host::self().products.push_back(std::exchange(host::self().pending_wgmmas, {})); }

// Calls `update(sum, left group, its row, right group, its row)` for each of this lane's sums, once they are awaited.
template <int kSums, class Update> void for_each_sum_later(float (&sums)[kSums], Update update) {
  const int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
  host::self().pending_wgmmas.push_back([=, &sums] {
    for (int i = 0; i < kSums; ++i) update(sums[i], 2 * warp + i / 2 % 2, lane / 4, i / 4, lane % 4 * 2 + i % 2);
  });
}

template <class Left, class Right, int kSums, class Line>
void wgmma(float (&sums)[kSums], const Line* left, int left_spacing, const Line* right, bool accumulates) {
  for_each_sum_later(sums, [=](float& result, int left_group, int left_row, int right_group, int right_row) {
    const auto* lefts = (const Left*)&left[left_group * left_spacing + left_row];
    const auto* rights = (const Right*)&right[right_group * 8 + right_row];
    double sum = accumulates ? result : 0;
    for (size_t k = 0; k < sizeof(Line) / sizeof(Left); ++k) sum += double(widen(lefts[k])) * widen(rights[k]);
    result = sum;
  });
  wgmma_commit_group();
}

struct WgmmaOperand {
  const char* first;
  int group_bytes, skipped = 0;

  static WgmmaOperand groups_of(const void* first, int group_bytes) { return {(const char*)first, group_bytes}; }
  WgmmaOperand operator+(unsigned bytes) const { return {first + bytes, group_bytes, skipped}; }
  WgmmaOperand skipping(int quarters) const { return {first, group_bytes, quarters}; }
  template <class Entry> float at(int group, int row, int k) const {
    return widen(((const Entry*)(first + group * group_bytes))[k / 8 * 64 * (1 + skipped) + row * 8 + k % 8]);
  }
};

template <class Entry = Half, int kSums>
void wgmma(float (&sums)[kSums], WgmmaOperand left, WgmmaOperand right, bool accumulates) {
  for_each_sum_later(sums, [=](float& sum, int left_group, int left_row, int right_group, int right_row) {
    float terms[17] = {accumulates ? sum : 0};
    for (int k = 0; k < 16; ++k)
      terms[k + 1] = left.at<Entry>(left_group, left_row, k) * right.at<Entry>(right_group, right_row, k);
    sum = host::truncating_sum(terms);
  });
}

// `term` gets the fragments of the four lanes that hold a left row, which of their two it is, a right row, and k.
template <int kDepth, class T, int kSums, class Term>
void wgmma_from_registers(float (&sums)[kSums], const T (&left)[2][2], bool accumulates, Term term) {
  struct Fragment { T at[2][2]; } own;
  memcpy(own.at, left, sizeof own);
  std::array<Fragment, 4> quad;
  std::copy_n(host::gather_from_warp(own) + threadIdx.x % 32 / 4 * 4, 4, quad.begin());
  for_each_sum_later(sums, [=](float& sum, int left_group, int, int right_group, int right_row) {
    double terms[1 + kDepth] = {accumulates ? sum : 0};
    for (int k = 0; k < kDepth; ++k) terms[1 + k] = term(quad, left_group % 2, right_group, right_row, k);
    sum = host::truncating_sum(terms);
  });
}

template <class Entry = Half, int kSums>
void wgmma(float (&sums)[kSums], const unsigned (&left)[2][2], WgmmaOperand right, bool accumulates) {
  wgmma_from_registers<16>(sums, left, accumulates, [=](const auto& quad, int r, int group, int row, int k) {
    const auto pair = std::bit_cast<std::array<Entry, 2>>(quad[k % 8 / 2].at[r][k / 8]);
    return double(widen(pair[k % 2])) * right.at<Entry>(group, row, k);
  });
}

template <int kSums> void wgmma(float (&sums)[kSums], const float (&left)[2][2], WgmmaOperand right, bool accumulates) {
  wgmma_from_registers<8>(sums, left, accumulates, [=](const auto& quad, int r, int group, int row, int k) {
    const float other = ((const float*)(right.first + group * right.group_bytes))[k / 4 * 32 + row * 4 + k % 4];
    return double(host::as_tf32(quad[k % 4].at[r][k / 4])) * host::as_tf32(other);
  });
}

template <int kPending> void wgmma_wait_group() {
  __syncwarp();
  for (auto& products = host::self().products; products.size() > kPending; products.pop_front())
    for (auto& product : products.front()) product();
  __syncwarp();
}
