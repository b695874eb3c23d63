// Applies a FloatEpilogue with vector instructions.
#pragma once

#include "ops/kernels/elementwise/blocks.h"
#include "ops/kernels/elementwise/float_epilogue.h"

namespace jitney::JITNEY_ISA {

// Writes the block of the output that starts at (`row`, `column`). `sums` holds that block's
// accumulators.
inline void apply_epilogue(const FloatEpilogue& epilogue, const float* sums, int64_t sums_stride,
                           int64_t row, int64_t rows, int64_t column, int64_t columns) {
  const int64_t stride = epilogue.outputs;
  const float* bias = epilogue.bias;
  const float* residual = epilogue.residual;
  float* output = epilogue.output;
  const ActivationFunction function = epilogue.activation;
  const bool clamps = function.kind == Activation::clamp;
  const F32 low = splat<F32>(clamps ? function.low : -__builtin_inff());
  const F32 high = splat<F32>(clamps ? function.high : __builtin_inff());
  for (int64_t r = 0; r < rows; ++r) {
    const int64_t at = (row + r) * stride + column;
    for_vectors(columns, [&](int64_t c, int64_t count) JITNEY_LAMBDA {
      F32 value = load<F32>(sums + r * sums_stride + c, count);
      if (bias != nullptr) value += load<F32>(bias + column + c, count);
      if (residual != nullptr) value += load<F32>(residual + at + c, count);
      store(output + at + c, min(max(value, low), high), count);
    });
  }
  if (!clamps && function.kind != Activation::none) {
    activate_in_place(function, {output + row * stride + column, stride}, rows, columns);
  }
}

}  // namespace jitney::JITNEY_ISA
