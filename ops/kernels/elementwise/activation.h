// The activation functions that a kernel can fuse. activations.h computes them on vectors.
#pragma once

#include <cstdint>

namespace jitney {

// Saved models name their activations with strings, so these numbers may change.
enum class Activation : uint8_t { none, clamp, leaky_relu, gelu, gelu_tanh, silu, hardswish };

// An activation with its parameters. ReLU is `{Activation::clamp}`, and ReLU6 is
// `{Activation::clamp, 0, 6}`.
struct ActivationFunction {
  Activation kind = Activation::none;
  float low = 0;                  // The clamp's lower bound, or leaky ReLU's negative slope.
  float high = __builtin_inff();  // The clamp's upper bound.
};

}  // namespace jitney
