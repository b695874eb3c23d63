// The quantized layers' CPU kernels. docs/quantization.md specifies the packed format and how
// activations are rounded.
#pragma once

#include <cstdint>
#include <optional>

#include "ops/kernels/isa/executor.h"
#include "ops/kernels/isa/isa.h"

namespace jitney::quantized {

constexpr int64_t kFormatVersion = 1;
// A tile holds the codes of kBlock output channels for kChunk inputs, in `bits` lines.
constexpr int64_t kBlock = 16;
constexpr int64_t kChunk = 32;
constexpr int64_t kLineBytes = 64;

enum class Activation : uint8_t { none, relu, relu6, gelu, gelu_tanh, silu };

// Any bytes are valid codes. Group sizes are multiples of kChunk.
struct Layer {
  const uint8_t* tiles;
  const float* scales;
  const float* bias;  // Optional.
  int bits;
  int64_t outputs, depth;  // Of one convolution group. Both at least 1.
  std::optional<int64_t> group_size, activation_group;
  Activation activation;
};

// How many of a pixel's channels share a scale in a convolution with so many `inputs` to a group,
// or 0 if a whole sample does. Static, so that no two instruction sets share it.
static inline int64_t channels_per_scale(const Layer& layer, int64_t inputs) {
  if (!layer.activation_group || inputs % kChunk != 0) return 0;
  int64_t run = inputs < *layer.activation_group ? inputs : *layer.activation_group;
  while (inputs % run != 0) run -= kChunk;
  return run;
}

struct Linear {
  static constexpr bool kUsesVnni = true;

  struct Problem {
    int64_t rows;
    const float* input;
    float* output;
  };
  template <cpu::Isa>
  static void run(const Layer& layer, const Problem& problem, const cpu::Executor& executor);
};

struct Conv2d {
  static constexpr bool kUsesVnni = true;

  struct Axis {
    int64_t input, output, kernel, stride, padding, dilation;
  };
  struct Problem {
    int64_t batch, channels, groups;
    Axis y, x;
    bool channels_last;  // Of the input and the output, which are dense.
    // One input and one output per group. It is packed apart, and layer.outputs is 1.
    bool depthwise;
    const float* input;
    float* output;
    // Laid out as the output, and added before the activation. Only with the channels last.
    const float* residual = nullptr;
  };
  template <cpu::Isa>
  static void run(const Layer& layer, const Problem& problem, const cpu::Executor& executor);
};

}  // namespace jitney::quantized
