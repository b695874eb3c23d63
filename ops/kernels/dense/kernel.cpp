#include "ops/kernels/dense/kernel.h"

#include "ops/kernels/dense/attention.h"
#include "ops/kernels/dense/depthwise.h"
#include "ops/kernels/dense/grouped.h"
#include "ops/kernels/dense/product.h"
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
void im2col(const Windows& windows, int64_t first, int64_t count, float* to) {
  const Windows w = windows;  // A copy, which the stores cannot alias.
  const int64_t run = w.width.kernel * w.channels;
  for_windows(w, first, first + count, [&](const float* image, int64_t top, int64_t left) {
    const bool whole = w.width.dilation == 1 && holds(w.width, left);
    for (int64_t i = 0; i < w.height.kernel; ++i, to += run) {
      const int64_t y = top + i * w.height.dilation;
      if (whole && within(w.height, y)) {
        copy(image + (y * w.width.size + left) * w.channels, run, to);
        continue;
      }
      std::memset(to, 0, run * sizeof(float));
      for (int64_t j = 0; j < w.width.kernel && within(w.height, y); ++j) {
        const int64_t x = left + j * w.width.dilation;
        if (!within(w.width, x)) continue;
        copy(image + (y * w.width.size + x) * w.channels, w.channels, to + j * w.channels);
      }
    }
  });
}

void linear(const dense::Linear& p, const FloatEpilogue& epilogue, const cpu::Executor& executor) {
  const auto rows_at = [&](int64_t first, int64_t, float*) { return p.input + first * p.k_size; };
  multiply_rows(p.rows, p.k_size, p.weights, epilogue, false, rows_at, executor);
}

void convolve(const dense::Convolution& p, const FloatEpilogue& epilogue,
              const cpu::Executor& executor) {
  const Windows& w = p.windows;
  const auto pointwise = [](const WindowAxis& a) {
    return a.kernel == 1 && a.stride == 1 && a.padding == 0;
  };
  if (pointwise(w.height) && pointwise(w.width)) {
    return linear({count_of(w), w.channels, w.input, p.weights}, epilogue, executor);
  }
  if (p.transformed != nullptr) {
    const Winograd winograd(p, epilogue);
    if (winograd.pays() && winograd.suits_the_data(executor) && winograd.run(executor)) return;
  }
  const auto rows_at = [&](int64_t first, int64_t count, float* scratch) {
    im2col(w, first, count, scratch);
    return scratch;
  };
  multiply_rows(count_of(w), w.height.kernel * w.width.kernel * w.channels, p.weights, epilogue,
                true, rows_at, executor);
}

void max_pool(const Windows& windows, float* output, const cpu::Executor& executor) {
  const int64_t taps = windows.height.kernel * windows.width.kernel;
  const auto part = [&](int64_t begin, int64_t end) {
    const Windows w = windows;
    const Buffer<const float*> pixels(taps);
    float* to = output + begin * w.channels;
    for_windows(w, begin, end, [&](const float* image, int64_t top, int64_t left) {
      int64_t count = 0;
      for (int64_t i = 0; i < w.height.kernel; ++i) {
        for (int64_t j = 0; j < w.width.kernel; ++j) {
          const int64_t y = top + i * w.height.dilation;
          const int64_t x = left + j * w.width.dilation;
          if (!within(w.height, y) || !within(w.width, x)) continue;
          pixels.data()[count++] = image + (y * w.width.size + x) * w.channels;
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
void Multiply::run<JITNEY_ISA::kIsa>(const Linear& linear, const FloatEpilogue& epilogue,
                                     const cpu::Executor& executor) {
  JITNEY_ISA::panels::linear(linear, epilogue, executor);
}

template <>
void Multiply::run<JITNEY_ISA::kIsa>(const Convolution& convolution, const FloatEpilogue& epilogue,
                                     const cpu::Executor& executor) {
  JITNEY_ISA::panels::convolve(convolution, epilogue, executor);
}

template <>
void Multiply::run<JITNEY_ISA::kIsa>(const GroupedConvolution& convolution,
                                     const FloatEpilogue& epilogue, const cpu::Executor& executor) {
  if (convolution.groups == convolution.windows.channels &&
      convolution.groups == epilogue.outputs) {
    return JITNEY_ISA::panels::Depthwise(convolution, epilogue).run(executor);
  }
  JITNEY_ISA::panels::Grouped(convolution, epilogue).run(executor);
}

template <>
void Attend::run<JITNEY_ISA::kIsa>(const Attention& attention, bool* finite,
                                   const cpu::Executor& executor) {
  *finite = JITNEY_ISA::panels::Attention(attention).run(executor);
}

template <>
void MaxPool::run<JITNEY_ISA::kIsa>(const Windows& windows, float* output,
                                    const cpu::Executor& executor) {
  JITNEY_ISA::panels::max_pool(windows, output, executor);
}

}  // namespace jitney::dense
