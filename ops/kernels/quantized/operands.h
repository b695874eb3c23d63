// What the integer product takes: rounded rows, cut into segments.
#pragma once

#include "ops/kernels/dense/finishing.h"
#include "ops/kernels/isa/buffer.h"
#include "ops/kernels/quantized/kernel.h"
#include "ops/kernels/quantized/rounding.h"

namespace jitney::JITNEY_ISA {

using quantized::kBlock;
using quantized::kChunk;

constexpr int64_t gcd(int64_t a, int64_t b) { return b == 0 ? a : gcd(b, a % b); }

// A segment is a stretch of the depth over which neither scale changes.
struct Segments {
  // Short enough that a block's weights for it fit in L1 when widened, and its sums in 32 bits.
  static constexpr int64_t kLongest = 512;

  int64_t padded_depth, length, count;
  int64_t weight_groups, per_weight_group;

  // `activation_group` is 0 where a whole row shares its scale.
  Segments(const quantized::Layer& layer, int64_t activation_group)
      : padded_depth(round_up(layer.depth, kChunk)) {
    const auto boundary = [&](int64_t group) { return group < layer.depth ? group : 0; };
    const int64_t weight_group = boundary(layer.group_size ? *layer.group_size : 0);
    length = gcd(weight_group, boundary(activation_group));
    if (length == 0) length = min(padded_depth, kLongest);
    if (length > kLongest) length = gcd(length, kLongest);
    count = ceil_div(padded_depth, length);
    weight_groups = weight_group == 0 ? 1 : ceil_div(layer.depth, weight_group);
    per_weight_group = weight_group == 0 ? count : weight_group / length;
  }

  [[nodiscard]] int64_t length_of(int64_t segment) const {
    return min(length, padded_depth - segment * length);
  }
};

struct Segment {
  float scale;
  // Weights are stored with an offset that makes them unsigned. This takes it out again.
  int32_t correction;
};

JITNEY_INLINE int32_t correction_for(const int8_t* codes, int64_t count, int bits) {
  return sum_codes(codes, count) * -(1 << (bits - 1));
}

struct Row {
  const int8_t* codes;
  const Segment* segments;
};

// Rounded rows, one after another.
class RoundedRows {
 public:
  RoundedRows(const Segments& segments, int64_t rows)
      : shape(segments),
        codes_(rows * shape.padded_depth + kChunk),
        segments_(rows * shape.count) {}

  // Writes may run up to a chunk past the last row.
  [[nodiscard]] int8_t* codes(int64_t row) const {
    return codes_.data() + row * shape.padded_depth;
  }
  [[nodiscard]] Segment* segments(int64_t row) const {
    return segments_.data() + row * shape.count;
  }

  // Call once the row's codes are written, with zeros past the depth.
  [[nodiscard]] JITNEY_INLINE Row finish(int64_t row, const quantized::Layer& layer) const {
    for (int64_t s = 0; s < shape.count; ++s) {
      segments(row)[s].correction =
          correction_for(codes(row) + s * shape.length, shape.length_of(s), layer.bits);
    }
    return {codes(row), segments(row)};
  }

  const Segments shape;

 private:
  Buffer<int8_t> codes_;
  Buffer<Segment> segments_;
};

// What follows the layer's sums, as for a float layer. A row of `output` has `stride` values.
inline dense::Result result_of(const quantized::Layer& layer, float* output, int64_t stride,
                               const float* residual = nullptr) {
  using enum dense::Activation;
  constexpr dense::Activation kSame[] = {none, clamp, clamp, gelu, gelu_tanh, silu};
  return {.outputs = stride,
          .bias = layer.bias,
          .residual = residual,
          .activation = kSame[static_cast<int>(layer.activation)],
          .low = 0,
          .high = layer.activation == quantized::Activation::relu6 ? 6 : __builtin_inff(),
          .output = output};
}

// Rows times blocks of `layer`. The result's column 0 is the layer's channel 0.
struct IntegerProduct {
  const quantized::Layer& layer;
  const Segments& shape;
  const Row* rows;
  // How many segments from a row's start each of its segments lies. Null if they follow each other.
  const int64_t* places;
  dense::Result result;

  [[nodiscard]] int64_t place(int64_t segment) const {
    return places == nullptr ? segment : places[segment];
  }

  // Makes outputs of the totals of `height` rows and `blocks` blocks, less their padding.
  void finish(const F32* totals, int64_t row, int64_t height, int64_t block, int64_t blocks) const {
    panels::finish(result, reinterpret_cast<const float*>(totals), blocks * kBlock, row, height,
                   block * kBlock, min(blocks * kBlock, layer.outputs - block * kBlock));
  }
};

}  // namespace jitney::JITNEY_ISA
