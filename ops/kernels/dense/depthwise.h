// A convolution in which each channel has its own filter. Vectors run over the channels.
#pragma once

#include "ops/kernels/dense/product.h"
#include "ops/kernels/dense/windows.h"

namespace jitney::JITNEY_ISA::panels {

class Depthwise {
 public:
  Depthwise(const dense::GroupedConvolution& convolution, const FloatEpilogue& epilogue)
      : windows_(convolution.windows), weights_(convolution.weights), epilogue_(epilogue) {}

  void run(const cpu::Executor& executor) const {
    const Windows& w = windows_;
    const int64_t width = w.width.output_size();
    const int64_t height = w.height.output_size();
    const int64_t stride = round_up(w.channels, kLanes);
    // Windows before `inner_end` do not reach past the right edge.
    const WindowAxis unpadded{w.width.size + w.width.padding, w.width.kernel, w.width.stride, 0,
                              w.width.dilation};
    const int64_t inner_end = holds(unpadded, 0) ? unpadded.output_size() : 0;
    const auto part = [&](int64_t begin, int64_t end) {
      const Buffer<float> sums(kLowRows * stride);
      for (int64_t first = begin; first < end;) {
        const int64_t line = first / width;
        const int64_t count = min(min(end, (line + 1) * width) - first, kLowRows);
        const int64_t top = line % height * w.height.stride - w.height.padding;
        const Taps height_taps = taps_within(w.height, top);
        const float* image = w.input + line / height * w.height.size * w.width.size * w.channels;
        for (int64_t done = 0; done < count;) {
          const int64_t x = first - line * width + done;
          const int64_t left = x * w.width.stride - w.width.padding;
          const bool inner = left >= 0 && x < inner_end;
          const int64_t pixels = inner ? min<int64_t>(min(count - done, inner_end - x), kRows) : 1;
          const Taps width_taps = inner ? Taps{0, w.width.kernel} : taps_within(w.width, left);
          const Run run{image,
                        (top * w.width.size + left) * w.channels,
                        height_taps,
                        width_taps,
                        sums.data() + done * stride,
                        stride};
          with_constant<1, kRows>(pixels, [&](auto n) { add_up<n()>(run); });
          done += pixels;
        }
        apply_epilogue(epilogue_, sums.data(), stride, first, count, 0, w.channels);
        first += count;
      }
    };
    const int64_t work = count_of(w) * w.height.kernel * w.width.kernel * w.channels;
    executor.for_ranges(count_of(w), work >= kWorkForThreads / 4, part);
  }

 private:
  struct Taps {
    int64_t begin, end;
  };

  // Neighbouring windows of one line, of which the same taps lie in the image.
  struct Run {
    const float* image;
    int64_t corner;  // Of the first window. It may lie outside the image.
    Taps height, width;
    float* sums;
    int64_t stride;
  };

  static Taps taps_within(const WindowAxis& axis, int64_t begin) {
    if (holds(axis, begin)) return {0, axis.kernel};
    return {ceil_div(max<int64_t>(-begin, 0), axis.dilation),
            min(ceil_div(max<int64_t>(axis.size - begin, 0), axis.dilation), axis.kernel)};
  }

  template <int Pixels>
  __attribute__((noinline)) void add_up(const Run& run) const {
    constexpr int kMost = Pixels <= 3 ? 4 : 2;
    const int64_t channels = windows_.channels;
    int64_t c = 0;
    for (; c + kMost * kLanes <= channels; c += kMost * kLanes)
      multiply<Pixels, kMost>(run, c, kLanes);
    for (; c + kLanes <= channels; c += kLanes) multiply<Pixels, 1>(run, c, kLanes);
    if (c < channels) multiply<Pixels, 1>(run, c, min<int64_t>(channels - c, kLanes - 1));
  }

  template <int Pixels, int Vectors>
  JITNEY_INLINE void multiply(const Run& run, int64_t channel, int64_t lanes) const {
    const Windows& w = windows_;
    const int64_t size = w.height.kernel * w.width.kernel * kLanes;
    const int64_t step = w.width.stride * w.channels;
    const int64_t tap_stride_y = w.height.dilation * w.width.size * w.channels;
    const int64_t tap_stride_x = w.width.dilation * w.channels;
    F32 sum[Pixels][Vectors] = {};
    for (int64_t i = run.height.begin; i < run.height.end; ++i) {
      const float* weights = weights_ + channel / kLanes * size + i * w.width.kernel * kLanes;
      for (int64_t j = run.width.begin; j < run.width.end; ++j) {
        const float* pixel =
            run.image + (run.corner + i * tap_stride_y + j * tap_stride_x + channel);
        unrolled<Vectors>([&](auto v) JITNEY_LAMBDA {
          F32 weight = load<F32>(weights + v * size + j * kLanes);
          pin(weight);
          unrolled<Pixels>([&](auto p) JITNEY_LAMBDA {
            sum[p][v] = fma(load<F32>(pixel + p * step + v * kLanes, lanes), weight, sum[p][v]);
          });
        });
      }
    }
    float* sums = run.sums + channel;
    const int64_t stride = run.stride;
    unrolled<Pixels>([&](auto p) JITNEY_LAMBDA {
      unrolled<Vectors>([&](auto v)
                            JITNEY_LAMBDA { store(sums + p * stride + v * kLanes, sum[p][v]); });
    });
  }

  const Windows& windows_;
  const float* weights_;
  const FloatEpilogue& epilogue_;
};

}  // namespace jitney::JITNEY_ISA::panels
