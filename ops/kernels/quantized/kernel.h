// The quantized layers' CPU kernels. docs/quantization.md specifies the packed weight format and
// how activations are quantized. A "code" is a quantized integer value, and K is the dimension that
// a matrix product sums over.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "ops/kernels/convolution/window.h"
#include "ops/kernels/elementwise/activation.h"
#include "ops/kernels/isa/executor.h"
#include "ops/kernels/isa/isa.h"
#include "ops/kernels/isa/sizes.h"

namespace jitney::quantized {

constexpr int64_t kFormatVersion = 1;
// A tile of packed weights holds the codes of kBlock output channels for kChunk values of K. It
// takes `bits` lines of kLineBytes bytes.
constexpr int64_t kBlock = 16;
constexpr int64_t kChunk = 32;
constexpr int64_t kLineBytes = 64;

// These keep every product of sizes, and a depthwise layer's integer sums, from overflowing.
constexpr int64_t kMaxSize = int64_t{1} << 28;
constexpr int64_t kMaxTaps = int64_t{1} << 16;
constexpr double kMinInputScale = 1e-30, kMaxInputScale = 1e30;

// The leading sizes of a layer's tensors. `outputs` and `k_size` are per convolution group.
struct PackedSizes {
  [[gnu::always_inline]] constexpr PackedSizes(int64_t groups, int64_t outputs, int64_t k_size,
                                               bool depthwise)
      : blocks(depthwise ? ceil_div(groups, kBlock) : groups * ceil_div(outputs, kBlock)),
        tiles(depthwise ? ceil_div(groups * k_size, kBlock * kChunk)
                        : blocks * ceil_div(k_size, kChunk)) {}
  int64_t blocks, tiles;
};

// By the name that saved models hold. Static, so that each instruction set has its own copy.
static inline std::optional<ActivationFunction> activation_named(std::string_view name) {
  if (name == "none") return ActivationFunction{};
  if (name == "relu") return ActivationFunction{Activation::clamp};
  if (name == "relu6") return ActivationFunction{Activation::clamp, 0, 6};
  if (name == "gelu") return ActivationFunction{Activation::gelu};
  if (name == "gelu_tanh") return ActivationFunction{Activation::gelu_tanh};
  if (name == "silu") return ActivationFunction{Activation::silu};
  if (name == "sigmoid") return ActivationFunction{Activation::sigmoid};
  if (name == "hardsigmoid") return ActivationFunction{Activation::hardsigmoid};
  if (name == "hardswish") return ActivationFunction{Activation::hardswish};
  return std::nullopt;
}

// Any bytes are valid codes. Group sizes are multiples of kChunk.
struct Layer {
  const uint8_t* tiles;
  const float* scales;
  const float* bias;  // Optional.
  int bits;
  int64_t outputs, k_size;  // Per convolution group. Both are at least 1.
  // How many consecutive weights, and activations, share a scale. Without a size, a whole row does.
  std::optional<int64_t> group_size, activation_group;
  ActivationFunction activation;
};

// How many of a pixel's channels share an activation scale, in a convolution with `inputs` channels
// per group. Returns 0 if a whole sample shares one scale. Static, so that each instruction set has
// its own copy.
static inline int64_t channels_per_scale(const Layer& layer, int64_t inputs) {
  if (!layer.activation_group || inputs % kChunk != 0) return 0;
  int64_t channels = inputs < *layer.activation_group ? inputs : *layer.activation_group;
  while (inputs % channels != 0) channels -= kChunk;
  return channels;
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

  struct Problem {
    int64_t batch, channels, groups;
    WindowAxis height, width;
    bool channels_last;  // The layout of the input and the output, which are contiguous.
    // One input and one output channel per group. The weights then have their own packed layout,
    // and layer.outputs is 1.
    bool depthwise;
    const float* input;
    float* output;
    // Optional, and only with channels_last. Has the output's layout, and is added before the
    // activation.
    const float* residual = nullptr;
  };
  template <cpu::Isa>
  static void run(const Layer& layer, const Problem& problem, const cpu::Executor& executor);
};

}  // namespace jitney::quantized
