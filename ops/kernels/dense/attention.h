// softmax(scale * Q K' + mask) V for each head, as two products with packed keys and values.
#pragma once

#include <atomic>

#include "ops/kernels/dense/product.h"
#include "ops/kernels/isa/gather.h"

namespace jitney::JITNEY_ISA::panels {

class Attention {
  static constexpr int64_t kMostQueries = int64_t{8} * kRows;  // In a block.

 public:
  explicit Attention(const dense::Attention& problem)
      : p_(problem),
        keys_(round_up(p_.keys, kWidth)),
        padded_head_size_(round_up(p_.head_size, kWidth)) {}

  // Whether every output is finite. If not, they are of no use.
  [[nodiscard]] bool run(const cpu::Executor& executor) const {
    const int64_t blocks = ceil_div(p_.queries, kMostQueries);
    const int64_t tasks = p_.batch * p_.heads * blocks;
    std::atomic<bool> finite = true;
    const auto part = [&](int64_t begin, int64_t end) {
      const Buffer<float> keys(keys_ * p_.head_size);
      const Buffer<float> values(p_.keys * padded_head_size_);
      const Buffer<float> scores(kMostQueries * keys_);
      const Buffer<float> sums(kMostQueries * padded_head_size_);
      const Scratch scratch{keys.data(), values.data(), scores.data(), sums.data()};
      // The lanes past the last key stay zero.
      std::memset(keys.data() + (keys_ - kWidth) * p_.head_size, 0,
                  kWidth * p_.head_size * sizeof(float));
      for (int64_t task = begin; task < end; ++task) {
        const Head head{task / blocks / p_.heads, task / blocks % p_.heads};
        const int64_t block = task % blocks;
        if (task == begin || block == 0) pack(head, scratch);
        const int64_t first = p_.queries * block / blocks;
        if (!attend(head, first, p_.queries * (block + 1) / blocks - first, scratch))
          finite = false;
      }
    };
    const int64_t work = 2 * p_.batch * p_.heads * p_.queries * p_.keys * p_.head_size;
    executor.for_ranges(tasks, work >= kWorkForThreads, part);
    return finite;
  }

 private:
  struct Head {
    int64_t sample, index;

    template <class T>
    [[nodiscard]] T* row(const dense::Heads<T>& of, int64_t at) const {
      return of.data + sample * of.sample_stride + index * of.head_stride + at * of.row_stride;
    }
  };
  struct Scratch {
    float *keys, *values, *scores, *sums;
  };

  void pack(Head head, const Scratch& to) const {
    head.index /= p_.heads_per_key;
    for (int64_t k = 0; k < p_.keys; k += kWidth) {
      jitney::JITNEY_ISA::transpose(head.row(p_.key, k), p_.key.row_stride,
                                    min(kWidth, p_.keys - k), p_.head_size,
                                    to.keys + k * p_.head_size, kWidth);
    }
    for (int64_t k = 0; k < p_.keys; ++k) {
      const float* from = head.row(p_.value, k);
      for (int64_t c = 0; c < p_.head_size; c += kLanes) {
        store(to.values + (c / kWidth * p_.keys + k) * kWidth + c % kWidth,
              load<F32>(from + c, p_.head_size - c));
      }
    }
  }

  // sums = left * panels, where a panel's rows past `k_size` are left out.
  static void product(const float* left, int64_t left_stride, int64_t rows, int64_t k_size,
                      const float* panels, int64_t panel_rows, int64_t columns, float* sums,
                      int64_t sums_stride) {
    for (int64_t c = 0; c < columns; c += kWidth) {
      const float* panel = panels + c * panel_rows;
      multiply({.left = left,
                .left_stride = left_stride,
                .panel = panel,
                .k_size = k_size,
                .sums = sums + c,
                .sums_stride = sums_stride,
                .ahead = panel,
                .ahead_step = 0,
                .output = sums,
                .output_stride = 0},
               rows, min(kWidth, columns - c));
    }
  }

  [[nodiscard]] bool attend(Head head, int64_t first, int64_t rows, const Scratch& s) const {
    const int64_t keys = p_.causal ? min(first + rows, p_.keys) : p_.keys;
    product(head.row(p_.query, first), p_.query.row_stride, rows, p_.head_size, s.keys,
            p_.head_size, keys, s.scores, keys_);
    float largest[kMostQueries];
    float totals[kMostQueries];
    for (int64_t r = 0; r < rows; ++r) {
      largest[r] = scale_and_mask(s.scores + r * keys_, keys,
                                  p_.mask.data == nullptr ? nullptr : head.row(p_.mask, first + r),
                                  p_.causal ? min(first + r + 1, keys) : keys);
    }
    for (int64_t r = 0; r < rows; ++r) {
      float* scores = s.scores + r * keys_;
      const F32 most = splat<F32>(largest[r]);
      F32 total{};
      for (int64_t k = 0; k < keys; k += kLanes) {
        const F32 weight = exp(load<F32>(scores + k) - most);
        store(scores + k, weight);
        total += weight;
      }
      totals[r] = sum_lanes(total);
    }
    product(s.scores, keys_, rows, keys, s.values, p_.keys, p_.head_size, s.sums,
            padded_head_size_);
    F32 zero{};
    for (int64_t r = 0; r < rows; ++r) {
      float* to = head.row(p_.output, first + r);
      const float inverse = 1 / totals[r];
      for (int64_t c = 0; c < p_.head_size; c += kLanes) {
        const F32 value = load<F32>(s.sums + r * padded_head_size_ + c) * inverse;
        store(to + c, value, p_.head_size - c);
        zero = fma(value, F32{}, zero);
      }
    }
    return !any(zero != 0);
  }

  // Gives the largest score. Keys from `seen` on are masked, up to a whole vector.
  JITNEY_INLINE float scale_and_mask(float* scores, int64_t keys, const float* mask,
                                     int64_t seen) const {
    const F32 never = splat<F32>(-__builtin_inff());
    const float scale = p_.scale;
    F32 most = never;
    for (int64_t k = 0; k < keys; k += kLanes) {
      F32 score = load<F32>(scores + k) * scale;
      if (mask != nullptr) score += load<F32>(mask + k, keys - k);
      if (k + kLanes > seen) score = iota<I32>() < static_cast<int32_t>(seen - k) ? score : never;
      store(scores + k, score);
      most = max(most, score);
    }
    return max_lane(most);
  }

  const dense::Attention& p_;
  int64_t keys_, padded_head_size_;  // In whole panels.
};

}  // namespace jitney::JITNEY_ISA::panels
