// A 3x3 convolution by Winograd's F(4x4, 3x3): 36 products for 16 outputs, where it had 144.
#pragma once

#include <atomic>

#include "ops/kernels/dense/product.h"

namespace jitney::JITNEY_ISA::panels {

class Winograd {
 public:
  Winograd(const dense::Convolution& convolution, const FloatEpilogue& epilogue)
      : windows_(convolution.windows),
        weights_(convolution.transformed),
        epilogue_(epilogue),
        height_(windows_.height.output_size()),
        width_(windows_.width.output_size()),
        tile_rows_(ceil_div(height_, kOut)),
        tile_columns_(ceil_div(width_, kOut)),
        padded_channels_(round_up(windows_.channels, kLanes)),
        outputs_(round_up(epilogue.outputs, kLanes)) {}

  // With few or half-empty tiles, reading four times the weights takes longer than it saves.
  [[nodiscard]] bool pays() const {
    return windows_.batch * tile_rows_ * tile_columns_ >= 9 &&
           tile_rows_ * tile_columns_ * 7 <= height_ * width_;
  }

  // Every output of a tile carries the rounding error of the tile's largest input. So this says
  // whether each window holds a value of nearly that size, which rules out a window of zeros beside
  // other values, and a window beside an outlier.
  [[nodiscard]] bool suits_the_data(const cpu::Executor& executor) const {
    const int64_t channels = windows_.channels;
    const int64_t area = windows_.height.size * windows_.width.size;
    const Buffer<float> peaks(windows_.batch * area);
    const bool is_large = windows_.batch * area * channels >= kWorkForThreads;
    executor.for_ranges(windows_.batch * area, is_large, [&](int64_t begin, int64_t end) {
      for (int64_t pixel = begin; pixel < end; ++pixel) {
        const float* values = windows_.input + pixel * channels;
        const auto size_of = [](F32 x) { return bits_as<F32>(bits_as<I32>(x) & INT32_MAX); };
        F32 peak{};
        int64_t c = 0;
        for (; c + kLanes <= channels; c += kLanes)
          peak = max(peak, size_of(load<F32>(values + c)));
        if (c < channels) peak = max(peak, size_of(load<F32>(values + c, channels - c)));
        peaks.data()[pixel] = max_lane(peak);
      }
    });
    for (int64_t image = 0; image < windows_.batch; ++image) {
      for (int64_t top = 0; top < height_; top += kOut) {
        for (int64_t left = 0; left < width_; left += kOut) {
          if (!is_even(peaks.data() + image * area, top, left)) return false;
        }
      }
    }
    return true;
  }

  // False if a sum was not finite: the transforms spread that over a tile, and turn infinities
  // into NaN, so the output is then of no use.
  [[nodiscard]] bool run(const cpu::Executor& executor) const {
    const int64_t tiles = windows_.batch * tile_rows_ * tile_columns_;
    const int64_t blocks =
        ceil_div(tiles, padded_channels_ + outputs_ <= 128 ? 2 * kRows : 4 * kRows);
    const int64_t most = ceil_div(tiles, blocks);
    // Threads take whole blocks if there are enough, and otherwise share each.
    const bool apart = blocks >= 4 * executor.threads || blocks % executor.threads == 0;
    std::atomic<bool> finite = true;
    executor.for_ranges(blocks, apart, [&](int64_t begin, int64_t end) {
      const cpu::Executor team = apart ? cpu::Executor{} : executor;
      // An odd number of lines apart, so that the 36 do not meet in one set of the cache.
      const int64_t in_stride = round_up(most * padded_channels_, 32) + 16;
      const int64_t out_stride = round_up(most * outputs_, 32) + 16;
      const Buffer<float> inputs(kSquare * in_stride);
      const Buffer<float> sums(kSquare * out_stride);
      for (int64_t block = begin; block < end; ++block) {
        const int64_t first = tiles * block / blocks;
        const int64_t count = tiles * (block + 1) / blocks - first;
        team.for_ranges(count, true, [&](int64_t from, int64_t to) {
          for (int64_t i = from; i < to; ++i) {
            transform_input(first + i, inputs.data() + i * padded_channels_, in_stride);
          }
        });
        team.for_ranges(kSquare, true, [&](int64_t from, int64_t to) {
          for (int64_t point = from; point < to; ++point) {
            multiply_point(point, inputs.data() + point * in_stride, count,
                           sums.data() + point * out_stride);
          }
        });
        team.for_ranges(count, true, [&](int64_t from, int64_t to) {
          const Buffer<float> pixels(kOut * kOut * outputs_);
          for (int64_t i = from; i < to; ++i) {
            if (!transform_sums(sums.data() + i * outputs_, out_stride, pixels.data())) {
              finite = false;
            }
            finish_tile(first + i, pixels.data());
          }
        });
      }
    });
    return finite;
  }

 private:
  static constexpr int kIn = dense::kPoints, kOut = 4, kSquare = kIn * kIn;
  static constexpr float kA = dense::kNear, kB = dense::kFar;

  static constexpr float kWidestRange = 16;

  // `peaks` has the largest magnitude of each pixel, and the tile's outputs begin at `top`, `left`.
  [[nodiscard]] bool is_even(const float* peaks, int64_t top, int64_t left) const {
    const auto peak_in = [&](int64_t y, int64_t x, int64_t side) JITNEY_LAMBDA {
      y -= windows_.height.padding;
      x -= windows_.width.padding;
      float peak = 0;
      for (int64_t i = max<int64_t>(y, 0); i < min(y + side, windows_.height.size); ++i) {
        for (int64_t j = max<int64_t>(x, 0); j < min(x + side, windows_.width.size); ++j) {
          peak = max(peak, peaks[i * windows_.width.size + j]);
        }
      }
      return peak;
    };
    const float least = peak_in(top, left, kIn) / kWidestRange;
    for (int64_t y = top; y < min(top + kOut, height_); ++y) {
      for (int64_t x = left; x < min(left + kOut, width_); ++x) {
        // The middle pixel usually settles it.
        if (peak_in(y + 1, x + 1, 1) < least && peak_in(y, x, 3) < least) return false;
      }
    }
    return true;
  }

  static JITNEY_INLINE F32 scaled(float factor, F32 x, F32 plus) {
    return fma(splat<F32>(factor), x, plus);
  }

  // Calls put(i, value) for the points 0, a, -a, b, -b and infinity.
  template <class F>
  static JITNEY_INLINE void to_points(const F32 (&d)[kIn], const F& put) {
    constexpr float kProduct = kA * kA * kB * kB;
    constexpr float kSum = kA * kA + kB * kB;
    const auto pair = [&](int at, float point, float other) JITNEY_LAMBDA {
      const F32 even = scaled(-other * other, d[2], d[4]);
      const F32 odd = scaled(-other * other, d[1], d[3]);
      put(at, scaled(point, odd, even));
      put(at + 1, scaled(-point, odd, even));
    };
    put(0, scaled(kProduct, d[0], scaled(-kSum, d[2], d[4])));
    pair(1, kA, kB);
    pair(3, kB, kA);
    put(5, scaled(kProduct, d[1], scaled(-kSum, d[3], d[5])));
  }

  template <class F>
  static JITNEY_INLINE void from_points(const F32 (&m)[kIn], const F& put) {
    const F32 near_even = m[1] + m[2];
    const F32 near_odd = m[1] - m[2];
    const F32 far_even = m[3] + m[4];
    const F32 far_odd = m[3] - m[4];
    put(0, m[0] + near_even + far_even);
    put(1, scaled(kA, near_odd, kB * far_odd));
    put(2, scaled(kA * kA, near_even, kB * kB * far_even));
    put(3, scaled(kA * kA * kA, near_odd, scaled(kB * kB * kB, far_odd, m[5])));
  }

  void transform_input(int64_t tile, float* to, int64_t stride) const {
    const int64_t channels = windows_.channels;
    const int64_t rows = windows_.height.size;
    const int64_t columns = windows_.width.size;
    const int64_t top = tile / tile_columns_ % tile_rows_ * kOut - windows_.height.padding;
    const int64_t left = tile % tile_columns_ * kOut - windows_.width.padding;
    const float* image =
        windows_.input + tile / (tile_columns_ * tile_rows_) * rows * columns * channels;
    const float* pixels[kIn][kIn];
    for (int64_t y = top; y < top + kIn; ++y) {
      for (int64_t x = left; x < left + kIn; ++x) {
        const bool inside = y >= 0 && y < rows && x >= 0 && x < columns;
        pixels[x - left][y - top] = inside ? image + (y * columns + x) * channels : nullptr;
      }
    }
    for (int64_t c = 0; c < channels; c += kLanes) {
      F32 half[kIn][kIn];
      for (int x = 0; x < kIn; ++x) {
        F32 column[kIn];
        unrolled<kIn>([&](auto y) JITNEY_LAMBDA {
          column[y] = pixels[x][y] == nullptr ? F32{} : load<F32>(pixels[x][y] + c, channels - c);
        });
        to_points(column, [&](int y, F32 value) JITNEY_LAMBDA { half[y][x] = value; });
      }
      for (int64_t y = 0; y < kIn; ++y) {
        float* row = to + y * kIn * stride + c;
        to_points(half[y], [&](int x, F32 value) JITNEY_LAMBDA { store(row + x * stride, value); });
      }
    }
  }

  void multiply_point(int64_t point, const float* inputs, int64_t tiles, float* sums) const {
    const int64_t count = ceil_div(epilogue_.outputs, kWidth);
    const int64_t size = windows_.channels * kWidth;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t index = point * count + i;
      multiply({.left = inputs,
                .left_stride = padded_channels_,
                .panel = weights_ + index * size,
                .k_size = windows_.channels,
                .sums = sums + i * kWidth,
                .sums_stride = outputs_,
                .ahead = weights_ + min(index + 1, kSquare * count - 1) * size,
                .ahead_step = 0,
                .output = sums,
                .output_stride = 0},
               tiles, min(kWidth, epilogue_.outputs - i * kWidth));
    }
  }

  // Whether all are finite.
  bool transform_sums(const float* sums, int64_t stride, float* pixels) const {
    const int64_t outputs = outputs_;
    F32 zero{};
    for (int64_t c = 0; c < outputs; c += kLanes) {
      F32 half[kOut][kIn];
      for (int x = 0; x < kIn; ++x) {
        F32 column[kIn];
        unrolled<kIn>([&](auto y) JITNEY_LAMBDA {
          column[y] = load<F32>(sums + (y * kIn + x) * stride + c);
        });
        from_points(column, [&](int y, F32 value) JITNEY_LAMBDA { half[y][x] = value; });
      }
      for (int64_t y = 0; y < kOut; ++y) {
        F32 total{};
        from_points(half[y], [&](int x, F32 value) JITNEY_LAMBDA {
          store(pixels + (y * kOut + x) * outputs + c, value);
          total += value;
        });
        zero = fma(total, F32{}, zero);
      }
    }
    return !any(zero != 0);
  }

  void finish_tile(int64_t tile, const float* pixels) const {
    const int64_t top = tile / tile_columns_ % tile_rows_ * kOut;
    const int64_t left = tile % tile_columns_ * kOut;
    for (int64_t y = top; y < min(top + kOut, height_); ++y) {
      apply_epilogue(epilogue_, pixels + (y - top) * kOut * outputs_, outputs_,
                     (tile / (tile_columns_ * tile_rows_) * height_ + y) * width_ + left,
                     min<int64_t>(kOut, width_ - left), 0, epilogue_.outputs);
    }
  }

  const dense::Windows& windows_;
  const float* weights_;
  const FloatEpilogue& epilogue_;
  int64_t height_, width_;  // Of the output.
  int64_t tile_rows_, tile_columns_;
  int64_t padded_channels_, outputs_;  // In whole vectors.
};

}  // namespace jitney::JITNEY_ISA::panels
