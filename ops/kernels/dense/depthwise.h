// A convolution in which each channel has its own filter. Vectors run over the channels.
#pragma once

#include "ops/kernels/dense/product.h"
#include "ops/kernels/dense/windows.h"

namespace jitney::JITNEY_ISA::panels {

class Depthwise {
 public:
  Depthwise(const dense::GroupedConvolution& convolution, const Result& result)
      : windows_(convolution.windows), weights_(convolution.weights), result_(result) {}

  void run(const cpu::Executor& executor) const {
    const Windows& w = windows_;
    const int64_t width = w.across.steps();
    const int64_t height = w.down.steps();
    const int64_t stride = round_up(w.channels, kLanes);
    // Windows before `inner_end` do not reach past the right edge.
    const Axis unpadded{w.across.size + w.across.padding, w.across.kernel, w.across.stride, 0,
                        w.across.dilation};
    const int64_t inner_end = holds(unpadded, 0) ? unpadded.steps() : 0;
    const auto part = [&](int64_t begin, int64_t end) {
      const Buffer<float> sums(kLowRows * stride);
      for (int64_t first = begin; first < end;) {
        const int64_t line = first / width;
        const int64_t count = min(min(end, (line + 1) * width) - first, kLowRows);
        const int64_t top = line % height * w.down.stride - w.down.padding;
        const Taps down = taps_within(w.down, top);
        const float* image = w.input + line / height * w.down.size * w.across.size * w.channels;
        for (int64_t done = 0; done < count;) {
          const int64_t x = first - line * width + done;
          const int64_t left = x * w.across.stride - w.across.padding;
          const bool inner = left >= 0 && x < inner_end;
          const int64_t pixels = inner ? min<int64_t>(min(count - done, inner_end - x), kRows) : 1;
          const Taps across = inner ? Taps{0, w.across.kernel} : taps_within(w.across, left);
          const Run run{image,
                        (top * w.across.size + left) * w.channels,
                        down,
                        across,
                        sums.data() + done * stride,
                        stride};
          with_constant<1, kRows>(pixels, [&](auto n) { add_up<n()>(run); });
          done += pixels;
        }
        finish(result_, sums.data(), stride, first, count, 0, w.channels);
        first += count;
      }
    };
    const int64_t work = count_of(w) * w.down.kernel * w.across.kernel * w.channels;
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
    Taps down, across;
    float* sums;
    int64_t stride;
  };

  static Taps taps_within(const Axis& axis, int64_t begin) {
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
    const int64_t size = w.down.kernel * w.across.kernel * kLanes;
    const int64_t step = w.across.stride * w.channels;
    const int64_t down = w.down.dilation * w.across.size * w.channels;
    const int64_t across = w.across.dilation * w.channels;
    F32 sum[Pixels][Vectors] = {};
    for (int64_t i = run.down.begin; i < run.down.end; ++i) {
      const float* weights = weights_ + channel / kLanes * size + i * w.across.kernel * kLanes;
      for (int64_t j = run.across.begin; j < run.across.end; ++j) {
        const float* pixel = run.image + (run.corner + i * down + j * across + channel);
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
  const Result& result_;
};

}  // namespace jitney::JITNEY_ISA::panels
