// The epilogue that turns a layer's float32 accumulators into its output:
//   output = activation(accumulator + bias + residual)
#pragma once

#include <cstdint>

#include "ops/kernels/elementwise/activation.h"

namespace jitney {

struct FloatEpilogue {
  int64_t outputs;        // The length of a row of `output` and of `residual`. At least 1.
  const float* bias;      // [outputs]; optional.
  const float* residual;  // [rows, outputs]; optional.
  ActivationFunction activation;
  float* output;  // [rows, outputs]
};

}  // namespace jitney
