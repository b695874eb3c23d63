// What follows a layer's sums: the bias, the residual and the activation.
#pragma once

#include "ops/kernels/dense/kernel.h"
#include "ops/kernels/elementwise/activations.h"

namespace jitney::JITNEY_ISA::panels {

using dense::Activation;
using dense::Result;

// Calls body(activate) with the function of a vector that `result` asks for.
template <class F>
JITNEY_INLINE void with_activation(const Result& result, const F& body) {
  const F32 low = splat<F32>(result.low);
  const F32 high = splat<F32>(result.high);
  switch (result.activation) {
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

// Makes outputs of sums that begin at `row` and `column`.
inline void finish(const Result& result, const float* sums, int64_t sums_stride, int64_t row,
                   int64_t rows, int64_t column, int64_t columns) {
  const int64_t stride = result.outputs;
  const float* bias = result.bias;
  const float* residual = result.residual;
  float* output = result.output;
  with_activation(result, [&](const auto& activate) JITNEY_LAMBDA {
    const auto each_row = [&](auto adds) JITNEY_LAMBDA {
      for (int64_t r = 0; r < rows; ++r) {
        const int64_t at = (row + r) * stride + column;
        const auto step = [&](int64_t c, int64_t count) JITNEY_LAMBDA {
          F32 value = load<F32>(sums + r * sums_stride + c, count);
          if (bias != nullptr) value += load<F32>(bias + column + c, count);
          if constexpr (adds) value += load<F32>(residual + at + c, count);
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

}  // namespace jitney::JITNEY_ISA::panels
