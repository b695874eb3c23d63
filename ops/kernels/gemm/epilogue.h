// What a float layer does to its sums before it stores them.
#pragma once

#include "ops/kernels/elementwise/activation.h"

namespace jitney::kernels {

// output = activation(sum * scale + bias + residual). Each pointer is optional.
struct Epilogue {
  const float* scale = nullptr;     // One for each output channel.
  const float* bias = nullptr;      // One for each output channel.
  const float* residual = nullptr;  // Has the output's strides.
  ActivationFunction activation = {};
};

}  // namespace jitney::kernels
