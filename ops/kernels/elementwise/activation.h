// The functions of one float that kernels compute. activations.h has their vector code.
#pragma once

#include <cstdint>

namespace jitney {

// Saved models name their activations with strings, so these numbers may change.
enum class Activation : uint8_t {
  none,
  clamp,
  leaky_relu,
  elu,
  gelu,
  gelu_tanh,
  silu,
  mish,
  hardswish,
  hardsigmoid,
  sigmoid,
  tanh,
  exp,
  erf,
  sqrt,
  abs,
};

// An activation with its parameters. ReLU is `{Activation::clamp}`, and ReLU6 is
// `{Activation::clamp, 0, 6}`.
struct ActivationFunction {
  Activation kind = Activation::none;
  float low = 0;                  // The clamp's lower bound, leaky ReLU's slope, or ELU's alpha.
  float high = __builtin_inff();  // The clamp's upper bound.
};

}  // namespace jitney
