// The operands of the integer matrix product: quantized rows of activations, divided into segments.
#pragma once

#include "ops/kernels/elementwise/float_epilogue_simd.h"
#include "ops/kernels/isa/buffer.h"
#include "ops/kernels/quantized/kernel.h"
#include "ops/kernels/quantized/quantize.h"

namespace jitney::JITNEY_ISA {

using quantized::kBlock;
using quantized::kChunk;

constexpr int64_t gcd(int64_t a, int64_t b) { return b == 0 ? a : gcd(b, a % b); }

// A segment is a range of K over which neither the weight scale nor the activation scale changes,
// so its dot product can be accumulated in integers.
struct SegmentLayout {
  // At this length a block's weights fit in L1 as 16-bit integers, and the sums fit in 32 bits.
  static constexpr int64_t kMaxLength = 512;

  int64_t padded_k_size, length, count;
  int64_t weight_groups, segments_per_weight_group;

  // `activation_group` is 0 where a whole row shares its scale.
  SegmentLayout(const quantized::Layer& layer, int64_t activation_group)
      : padded_k_size(round_up(layer.k_size, kChunk)) {
    const auto boundary = [&](int64_t group) { return group < layer.k_size ? group : 0; };
    const int64_t weight_group = boundary(layer.group_size ? *layer.group_size : 0);
    length = gcd(weight_group, boundary(activation_group));
    if (length == 0) length = min(padded_k_size, kMaxLength);
    if (length > kMaxLength) length = gcd(length, kMaxLength);
    count = ceil_div(padded_k_size, length);
    weight_groups = weight_group == 0 ? 1 : ceil_div(layer.k_size, weight_group);
    segments_per_weight_group = weight_group == 0 ? count : weight_group / length;
  }

  [[nodiscard]] int64_t length_of(int64_t segment) const {
    return min(length, padded_k_size - segment * length);
  }
};

struct Segment {
  float scale;
  // Weight codes are stored with an offset that makes them unsigned. Adding this term to the
  // segment's dot product removes the offset's contribution.
  int32_t correction;
};

JITNEY_INLINE int32_t offset_correction(const int8_t* codes, int64_t count, int bits) {
  return sum_codes(codes, count) * -(1 << (bits - 1));
}

struct QuantizedRow {
  const int8_t* codes;
  const Segment* segments;
};

// A buffer of consecutive quantized rows.
class QuantizedRows {
 public:
  QuantizedRows(const SegmentLayout& segments, int64_t rows)
      : layout(segments),
        codes_(rows * layout.padded_k_size + kChunk),
        segments_(rows * layout.count) {}

  // Writes may run up to a chunk past the last row.
  [[nodiscard]] int8_t* codes(int64_t row) const {
    return codes_.data() + row * layout.padded_k_size;
  }
  [[nodiscard]] Segment* segments(int64_t row) const {
    return segments_.data() + row * layout.count;
  }

  // Computes the row's corrections. Call it after writing the row's codes, padded with zeros.
  [[nodiscard]] JITNEY_INLINE QuantizedRow add_corrections(int64_t row,
                                                           const quantized::Layer& layer) const {
    for (int64_t s = 0; s < layout.count; ++s) {
      segments(row)[s].correction =
          offset_correction(codes(row) + s * layout.length, layout.length_of(s), layer.bits);
    }
    return {codes(row), segments(row)};
  }

  const SegmentLayout layout;

 private:
  Buffer<int8_t> codes_;
  Buffer<Segment> segments_;
};

// `stride` is the length of a row of `output`.
inline FloatEpilogue epilogue_of(const quantized::Layer& layer, float* output, int64_t stride,
                                 const float* residual = nullptr) {
  return {.outputs = stride,
          .bias = layer.bias,
          .residual = residual,
          .activation = layer.activation,
          .output = output};
}

// The product of `rows` and the weights of `layer`. Column 0 of the output is the layer's output
// channel 0.
struct IntegerProduct {
  const quantized::Layer& layer;
  const SegmentLayout& layout;
  const QuantizedRow* rows;
  // For each segment of a row, its distance in segments from the row's start. Null if the segments
  // are consecutive.
  const int64_t* segment_offsets;
  FloatEpilogue epilogue;

  [[nodiscard]] int64_t segment_offset(int64_t segment) const {
    return segment_offsets == nullptr ? segment : segment_offsets[segment];
  }

  // Applies the epilogue to the accumulators of `height` rows and `blocks` blocks, and skips the
  // channels that pad the last block.
  void write_output(const F32* totals, int64_t row, int64_t height, int64_t block,
                    int64_t blocks) const {
    apply_epilogue(epilogue, reinterpret_cast<const float*>(totals), blocks * kBlock, row, height,
                   block * kBlock, min(blocks * kBlock, layer.outputs - block * kBlock));
  }
};

}  // namespace jitney::JITNEY_ISA
