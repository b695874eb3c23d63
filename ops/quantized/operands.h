// What the integer product takes: rounded rows, cut into segments.
#pragma once

#include "cpu/buffer.h"
#include "quantized/kernel.h"
#include "quantized/rounding.h"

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
};

// Rounded rows, each with a scale and a correction per segment.
class RoundedRows {
 public:
  struct Segment {
    float scale;
    // Weights are stored with an offset that makes them unsigned. This takes it out again.
    int32_t correction;
  };

  RoundedRows(const Segments& segments, int64_t rows)
      : shape(segments),
        codes_(rows * shape.padded_depth + 2 * kVectorBytes),
        segments_(rows * shape.count) {}

  // Writes may run up to a vector past the last row.
  [[nodiscard]] int8_t* codes(int64_t row) const {
    return codes_.data() + row * shape.padded_depth;
  }
  [[nodiscard]] Segment* segments(int64_t row) const {
    return segments_.data() + row * shape.count;
  }

  // Call once the row's codes are written.
  JITNEY_INLINE void finish(int64_t row, const quantized::Layer& layer) const {
    for (int64_t k = layer.depth; k < shape.padded_depth; ++k) codes(row)[k] = 0;
    for (int64_t s = 0, k = 0; s < shape.count; ++s, k += shape.length) {
      segments(row)[s].correction =
          sum_codes(codes(row) + k, min(shape.length, shape.padded_depth - k)) *
          -(1 << (layer.bits - 1));
    }
  }

  const Segments shape;

 private:
  Buffer<int8_t> codes_;
  Buffer<Segment> segments_;
};

// Rows of `input` times blocks of `layer`. The output's column 0 is the layer's channel 0.
struct IntegerProduct {
  const quantized::Layer& layer;
  const RoundedRows& input;
  float* output;
  int64_t output_stride;

  // Adds the bias to a row's totals from `block` on, and stores those that are not padding.
  JITNEY_INLINE void store_row(int64_t row, int64_t block, const F32* totals, int vectors) const {
    int64_t column = block * kBlock;
    for (int v = 0; v < vectors && column < layer.outputs; ++v, column += kLanes) {
      const int64_t count = layer.outputs - column;
      const F32 bias = layer.bias == nullptr ? F32{} : load<F32>(layer.bias + column, count);
      store(output + row * output_stride + column, totals[v] + bias, count);
    }
  }
};

}  // namespace jitney::JITNEY_ISA
