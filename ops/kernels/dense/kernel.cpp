#include "ops/kernels/dense/kernel.h"

#include "ops/kernels/dense/attention.h"
#include "ops/kernels/dense/depthwise.h"
#include "ops/kernels/dense/grouped.h"
#include "ops/kernels/dense/product.h"
#include "ops/kernels/dense/transpose.h"
#include "ops/kernels/dense/windows.h"
#include "ops/kernels/dense/winograd.h"

namespace jitney::JITNEY_ISA::panels {
namespace {

// Runs are short, and a call of memcpy costs as much as one.
JITNEY_INLINE void copy(const float* from, int64_t count, float* to) {
  if (count < kLanes) return store(to, load<F32>(from, count), count);
  for (int64_t i = 0; i + kLanes < count; i += kLanes) store(to + i, load<F32>(from + i));
  store(to + count - kLanes, load<F32>(from + count - kLanes));
}

// Lays each window out as a row.
void gather(const Windows& windows, int64_t first, int64_t count, float* to) {
  const Windows w = windows;  // A copy, which the stores cannot alias.
  const int64_t run = w.across.kernel * w.channels;
  for_windows(w, first, first + count, [&](const float* image, int64_t top, int64_t left) {
    const bool whole = w.across.dilation == 1 && holds(w.across, left);
    for (int64_t i = 0; i < w.down.kernel; ++i, to += run) {
      const int64_t y = top + i * w.down.dilation;
      if (whole && within(w.down, y)) {
        copy(image + (y * w.across.size + left) * w.channels, run, to);
        continue;
      }
      std::memset(to, 0, run * sizeof(float));
      for (int64_t j = 0; j < w.across.kernel && within(w.down, y); ++j) {
        const int64_t x = left + j * w.across.dilation;
        if (!within(w.across, x)) continue;
        copy(image + (y * w.across.size + x) * w.channels, w.channels, to + j * w.channels);
      }
    }
  });
}

void linear(const dense::Linear& p, const Result& result, const cpu::Executor& executor) {
  const auto rows_at = [&](int64_t first, int64_t, float*) { return p.input + first * p.depth; };
  multiply_rows(p.rows, p.depth, p.weights, result, false, rows_at, executor);
}

void convolve(const dense::Convolution& p, const Result& result, const cpu::Executor& executor) {
  const Windows& w = p.windows;
  const auto pointwise = [](const Axis& a) {
    return a.kernel == 1 && a.stride == 1 && a.padding == 0;
  };
  if (pointwise(w.down) && pointwise(w.across)) {
    return linear({count_of(w), w.channels, w.input, p.weights}, result, executor);
  }
  if (p.transformed != nullptr) {
    const Winograd winograd(p, result);
    if (winograd.pays() && winograd.suits_the_data(executor) && winograd.run(executor)) return;
  }
  const auto rows_at = [&](int64_t first, int64_t count, float* scratch) {
    gather(w, first, count, scratch);
    return scratch;
  };
  multiply_rows(count_of(w), w.down.kernel * w.across.kernel * w.channels, p.weights, result, true,
                rows_at, executor);
}

void max_pool(const Windows& windows, float* output, const cpu::Executor& executor) {
  const int64_t taps = windows.down.kernel * windows.across.kernel;
  const auto part = [&](int64_t begin, int64_t end) {
    const Windows w = windows;
    const Buffer<const float*> pixels(taps);
    float* to = output + begin * w.channels;
    for_windows(w, begin, end, [&](const float* image, int64_t top, int64_t left) {
      int64_t count = 0;
      for (int64_t i = 0; i < w.down.kernel; ++i) {
        for (int64_t j = 0; j < w.across.kernel; ++j) {
          const int64_t y = top + i * w.down.dilation;
          const int64_t x = left + j * w.across.dilation;
          if (!within(w.down, y) || !within(w.across, x)) continue;
          pixels.data()[count++] = image + (y * w.across.size + x) * w.channels;
        }
      }
      for (int64_t c = 0; c < w.channels; c += kLanes) {
        F32 most = splat<F32>(-__builtin_inff());
        I32 nan{};
        for (int64_t i = 0; i < count; ++i) {
          const F32 value = load<F32>(pixels.data()[i] + c, w.channels - c);
          most = max(most, value);
          nan |= value != value;  // NOLINT(misc-redundant-expression)
        }
        store(to + c, bits_as<F32>(bits_as<I32>(most) | nan), w.channels - c);
      }
      to += w.channels;
    });
  };
  const int64_t count = count_of(windows);
  executor.for_ranges(count, count * taps * windows.channels >= kWorkForThreads, part);
}

}  // namespace
}  // namespace jitney::JITNEY_ISA::panels

namespace jitney::dense {

template <>
void Multiply::run<JITNEY_ISA::kIsa>(const Linear& linear, const Result& result,
                                     const cpu::Executor& executor) {
  JITNEY_ISA::panels::linear(linear, result, executor);
}

template <>
void Multiply::run<JITNEY_ISA::kIsa>(const Convolution& convolution, const Result& result,
                                     const cpu::Executor& executor) {
  JITNEY_ISA::panels::convolve(convolution, result, executor);
}

template <>
void Multiply::run<JITNEY_ISA::kIsa>(const GroupedConvolution& convolution, const Result& result,
                                     const cpu::Executor& executor) {
  if (convolution.groups == convolution.windows.channels && convolution.groups == result.outputs) {
    return JITNEY_ISA::panels::Depthwise(convolution, result).run(executor);
  }
  JITNEY_ISA::panels::Grouped(convolution, result).run(executor);
}

template <>
void Attend::run<JITNEY_ISA::kIsa>(const Attention& attention, bool* finite,
                                   const cpu::Executor& executor) {
  *finite = JITNEY_ISA::panels::Attention(attention).run(executor);
}

template <>
void Transpose::run<JITNEY_ISA::kIsa>(const Matrices& matrices, float* output,
                                      const cpu::Executor& executor) {
  JITNEY_ISA::panels::transpose(matrices, output, executor);
}

template <>
void MaxPool::run<JITNEY_ISA::kIsa>(const Windows& windows, float* output,
                                    const cpu::Executor& executor) {
  JITNEY_ISA::panels::max_pool(windows, output, executor);
}

}  // namespace jitney::dense
