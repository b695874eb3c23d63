#include "ops/kernels/convolution/resample.h"

#include "ops/kernels/elementwise/blocks.h"
#include "ops/kernels/isa/workers.h"

namespace jitney::JITNEY_ISA::resample {
namespace {

using kernels::Resample;
using Mode = Resample::Mode;

struct Box {
  const float* sample;
  Resample::Window depth, height, width;
};

// Computes `Vectors` vectors of one pixel's channels. The last has `count` lanes.
template <Mode M, int Vectors>
JITNEY_INLINE void combine(const Resample::Problem& p, const Box& box, int64_t channel,
                           int64_t count, float* pixel) {
  F32 result[Vectors];
  unrolled<Vectors>([&](auto v) JITNEY_LAMBDA {
    result[v] = splat<F32>(M == Mode::maximum ? -__builtin_inff() : 0);
  });
  for (int64_t i = box.depth.first_tap; i < box.depth.end_tap; ++i) {
    for (int64_t j = box.height.first_tap; j < box.height.end_tap; ++j) {
      const float* row = box.sample + p.depth.taps[i].index * p.input_strides.plane +
                         p.height.taps[j].index * p.input_strides.row + channel;
      const float row_weight = p.depth.taps[i].weight * p.height.taps[j].weight;
      for (int64_t k = box.width.first_tap; k < box.width.end_tap; ++k) {
        const float* from = row + p.width.taps[k].index * p.input_strides.pixel;
        const F32 weight = splat<F32>(row_weight * p.width.taps[k].weight);
        unrolled<Vectors>([&](auto v) JITNEY_LAMBDA {
          const F32 x = load<F32>(from + v * kLanes, count);
          result[v] = M == Mode::maximum   ? max_or_nan(result[v], x)
                      : M == Mode::average ? result[v] + x
                                           : fma(x, weight, result[v]);
        });
      }
    }
  }
  const float divisor = box.depth.divisor * box.height.divisor * box.width.divisor;
  unrolled<Vectors>([&](auto v) JITNEY_LAMBDA {
    store(pixel + channel + v * kLanes, M == Mode::average ? result[v] / divisor : result[v],
          count);
  });
}

template <Mode M>
void resample_pixels(const Resample::Problem& problem, int64_t begin, int64_t end) {
  const Resample::Problem p = problem;  // A copy, which the stores cannot alias.
  const int64_t width = p.width.output_size;
  for (int64_t row = begin / width; row * width < end; ++row) {
    const int64_t y = row % p.height.output_size;
    const int64_t z = row / p.height.output_size % p.depth.output_size;
    const int64_t sample = row / p.height.output_size / p.depth.output_size;
    Box box{p.input + sample * p.input_strides.sample, p.depth.windows[z], p.height.windows[y], {}};
    for (int64_t x = max<int64_t>(begin - row * width, 0); x < min(end - row * width, width); ++x) {
      box.width = p.width.windows[x];
      float* pixel = p.output + p.output_strides.offset(sample, z, y, x);
      int64_t c = 0;
      for (; c + 8 * kLanes <= p.channels; c += 8 * kLanes) combine<M, 8>(p, box, c, kLanes, pixel);
      for (; c + 2 * kLanes <= p.channels; c += 2 * kLanes) combine<M, 2>(p, box, c, kLanes, pixel);
      for (; c < p.channels; c += kLanes) combine<M, 1>(p, box, c, p.channels - c, pixel);
    }
  }
}

}  // namespace
}  // namespace jitney::JITNEY_ISA::resample

template <>
void jitney::kernels::Resample::run<jitney::JITNEY_ISA::kIsa>(const Problem& p,
                                                              const cpu::Executor& executor) {
  using JITNEY_ISA::resample::resample_pixels;
  const auto part = p.mode == Mode::maximum   ? resample_pixels<Mode::maximum>
                    : p.mode == Mode::average ? resample_pixels<Mode::average>
                                              : resample_pixels<Mode::weighted>;
  const int64_t pixels = p.batch * p.depth.output_size * p.height.output_size * p.width.output_size;
  executor.for_ranges(pixels, 2 * pixels * p.channels >= kMinParallelElements,
                      [&](int64_t begin, int64_t end) { part(p, begin, end); });
}
