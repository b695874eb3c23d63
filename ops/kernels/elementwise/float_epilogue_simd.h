// Applies a FloatEpilogue with vector instructions.
#pragma once

#include "ops/kernels/elementwise/activations.h"
#include "ops/kernels/elementwise/float_epilogue.h"

namespace jitney::JITNEY_ISA {

// Calls body(activate), where activate(F32) computes `function`. Each activation gets its own copy
// of `body`, so no inner loop branches on the activation.
template <class F>
JITNEY_INLINE void with_activation(const ActivationFunction& function, const F& body) {
  const F32 low = splat<F32>(function.low);
  const F32 high = splat<F32>(function.high);
  switch (function.kind) {
    case Activation::none:
      return body([](F32 x) JITNEY_LAMBDA { return x; });
    case Activation::clamp:
      return body([=](F32 x) JITNEY_LAMBDA { return min(max(x, low), high); });
    case Activation::leaky_relu:
      return body([=](F32 x) JITNEY_LAMBDA { return x > 0 ? x : x * low; });
    case Activation::gelu:
      return body([](F32 x) JITNEY_LAMBDA { return gelu(x); });
    case Activation::gelu_tanh:
      return body([](F32 x) JITNEY_LAMBDA { return gelu_tanh(x); });
    case Activation::silu:
      return body([](F32 x) JITNEY_LAMBDA { return silu(x); });
    case Activation::hardswish:
      return body([](F32 x) JITNEY_LAMBDA { return hardswish(x); });
  }
}

// Writes the block of the output that starts at (`row`, `column`). `sums` holds that block's
// accumulators.
inline void apply_epilogue(const FloatEpilogue& epilogue, const float* sums, int64_t sums_stride,
                           int64_t row, int64_t rows, int64_t column, int64_t columns) {
  const int64_t stride = epilogue.outputs;
  const float* bias = epilogue.bias;
  const float* residual = epilogue.residual;
  float* output = epilogue.output;
  with_activation(epilogue.activation, [&](const auto& activate) JITNEY_LAMBDA {
    const auto each_row = [&](auto has_residual) JITNEY_LAMBDA {
      for (int64_t r = 0; r < rows; ++r) {
        const int64_t at = (row + r) * stride + column;
        const auto step = [&](int64_t c, int64_t count) JITNEY_LAMBDA {
          F32 value = load<F32>(sums + r * sums_stride + c, count);
          if (bias != nullptr) value += load<F32>(bias + column + c, count);
          if constexpr (has_residual) value += load<F32>(residual + at + c, count);
          store(output + at + c, activate(value), count);
        };
        int64_t c = 0;
        for (; c + kLanes <= columns; c += kLanes) step(c, kLanes);
        if (c < columns) step(c, columns - c);
      }
    };
    residual == nullptr ? each_row(std::false_type{}) : each_row(std::true_type{});
  });
}

}  // namespace jitney::JITNEY_ISA
