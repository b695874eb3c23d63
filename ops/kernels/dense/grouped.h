// Convolutions whose channels fall into groups. Those are too shallow to repay laying windows out
// as rows, so pixels are read in place, through a table of addresses.
#pragma once

#include "ops/kernels/dense/product.h"
#include "ops/kernels/dense/windows.h"

namespace jitney::JITNEY_ISA::panels {

class Grouped {
 public:
  Grouped(const dense::GroupedConvolution& convolution, const FloatEpilogue& epilogue)
      : windows_(convolution.windows),
        weights_(convolution.weights),
        epilogue_(epilogue),
        taps_(windows_.height.kernel * windows_.width.kernel),
        group_inputs_(windows_.channels / convolution.groups),
        group_outputs_(epilogue.outputs / convolution.groups),
        stride_(round_up(epilogue.outputs + kLanes, kLanes)) {}

  void run(const cpu::Executor& executor) const {
    const int64_t count = count_of(windows_);
    const int64_t weights = taps_ * group_inputs_ * epilogue_.outputs;
    const int64_t height = weights <= kNearWeights ? kLowRows : 2 * kLowRows;
    const auto part = [&](int64_t begin, int64_t end) {
      const Buffer<float> zeros(windows_.channels);
      std::memset(zeros.data(), 0, windows_.channels * sizeof(float));
      const Buffer<const float*> pixels(height * taps_);
      const Buffer<float> sums(height * stride_);
      const int64_t last = min(end * kRows, count);
      for (int64_t first = begin * kRows; first < last; first += height) {
        const int64_t rows = min(height, last - first);
        locate(first, rows, zeros.data(), pixels.data());
        add_up(pixels.data(), ceil_div(rows, kRows), sums.data());
        apply_epilogue(epilogue_, sums.data(), stride_, first, rows, 0, epilogue_.outputs);
      }
    };
    executor.for_ranges(ceil_div(count, kRows), count * weights >= kWorkForThreads / 4, part);
  }

 private:
  static_assert(kLanes == dense::vector_width(kIsa));

  // Fills [tiles][taps][kRows]. Padding, and what makes the last tile whole, is `zeros`.
  void locate(int64_t first, int64_t rows, const float* zeros, const float** pixels) const {
    const Windows w = windows_;  // A copy, which the stores cannot alias.
    const int64_t taps = taps_;
    const int64_t tap_stride_y = w.height.dilation * w.width.size * w.channels;
    const int64_t tap_stride_x = w.width.dilation * w.channels;
    const auto column = [&](int64_t row) {
      return pixels + row / kRows * kRows * taps + row % kRows;
    };
    int64_t row = 0;
    for_windows(w, first, first + rows, [&](const float* image, int64_t top, int64_t left) {
      const float** to = column(row++);
      const bool whole = holds(w.height, top) && holds(w.width, left);
      const int64_t corner = (top * w.width.size + left) * w.channels;
      for (int64_t i = 0; i < w.height.kernel; ++i) {
        for (int64_t j = 0; j < w.width.kernel; ++j, to += kRows) {
          const bool inside = whole || (within(w.height, top + i * w.height.dilation) &&
                                        within(w.width, left + j * w.width.dilation));
          *to = inside ? image + (corner + i * tap_stride_y + j * tap_stride_x) : zeros;
        }
      }
    });
    for (; row % kRows != 0; ++row) {
      for (int64_t tap = 0; tap < taps; ++tap) column(row)[tap * kRows] = zeros;
    }
  }

  // A vector that overhangs its group spills into the sums of the next, which come later.
  void add_up(const float* const* pixels, int64_t tiles, float* sums) const {
    const int64_t in_group = ceil_div(group_outputs_, kLanes);
    const int64_t vectors = epilogue_.outputs / group_outputs_ * in_group;
    const auto column = [&](int64_t v) {
      return v / in_group * group_outputs_ + v % in_group * kLanes;
    };
    for (int64_t v = 0; v < vectors; v += 2) {
      const float* weights = weights_ + v * taps_ * group_inputs_ * kLanes;
      const int64_t channels[] = {v / in_group * group_inputs_, (v + 1) / in_group * group_inputs_};
      const auto each = [=](const float* pixel, int i)
                            JITNEY_LAMBDA { return splat<F32>(pixel[channels[i]]); };
      const auto same = [=](const float* pixel, int) JITNEY_LAMBDA { return each(pixel, 0); };
      if (v + 1 == vectors) {
        multiply(pixels, tiles, weights, sums, {column(v)}, same);
      } else if (channels[0] == channels[1]) {
        multiply(pixels, tiles, weights, sums, {column(v), column(v + 1)}, same);
      } else {
        multiply(pixels, tiles, weights, sums, {column(v), column(v + 1)}, each);
      }
    }
  }

  // The sums of the vectors at `columns`. read(pixel + k, v) is vector v's factor at index k.
  template <int Vectors, class F>
  __attribute__((noinline)) void multiply(const float* const* pixels, int64_t tiles,
                                          const float* weights, float* sums,
                                          const int64_t (&columns)[Vectors], F read) const {
    const int64_t stride = stride_;
    const int64_t inputs = group_inputs_;
    const int64_t size = taps_ * inputs * kLanes;
    for (; tiles > 0; --tiles, sums += kRows * stride) {
      F32 sum[kRows][Vectors] = {};
      for (const float* line = weights; line != weights + size; pixels += kRows) {
        for (int64_t k = 0; k < inputs; ++k, line += kLanes) {
          F32 right[Vectors];
          unrolled<Vectors>([&](auto v) JITNEY_LAMBDA {
            right[v] = load<F32>(line + v * size);
            pin(right[v]);
          });
          unrolled<kRows>([&](auto r) JITNEY_LAMBDA {
            unrolled<Vectors>([&](auto v) JITNEY_LAMBDA {
              sum[r][v] = fma(read(pixels[r] + k, v), right[v], sum[r][v]);
            });
          });
        }
      }
      unrolled<kRows>([&](auto r) JITNEY_LAMBDA {
        unrolled<Vectors>([&](auto v)
                              JITNEY_LAMBDA { store(sums + r * stride + columns[v], sum[r][v]); });
      });
    }
  }

  const Windows& windows_;
  const float* weights_;
  const FloatEpilogue& epilogue_;
  int64_t taps_;
  int64_t group_inputs_, group_outputs_;
  int64_t stride_;  // Between two rows of sums.
};

}  // namespace jitney::JITNEY_ISA::panels
