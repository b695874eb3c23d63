// Rows of 8-bit activations times packed weights. Sums are exact integers on every instruction
// set; each segment's sum is then scaled and added in float.
#pragma once

#include "cpu/activations.h"
#include "cpu/buffer.h"
#include "quantized/rounding.h"
#include "quantized/unpack.h"

namespace jitney::JITNEY_ISA {

using quantized::kBlock;
using quantized::kChunk;

constexpr int64_t gcd(int64_t a, int64_t b) { return b == 0 ? a : gcd(b, a % b); }

// A segment is a stretch of the depth over which neither scale changes.
struct Segments {
  int64_t padded_depth, length, count;
  int64_t weight_groups, per_weight_group;

  // `activation_group` is 0 where a whole row shares its scale.
  Segments(const quantized::Layer& layer, int64_t activation_group)
      : padded_depth(round_up(layer.depth, kChunk)) {
    constexpr int64_t kLongest = 32768;  // 255 * 127 times this still fits in 32 bits.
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

// Sums of products of unsigned weight codes and signed activation codes, four to a lane.
template <int Bits>
struct Dot {
#ifdef __AVX512VNNI__
  static constexpr bool kSigned = false;
  static constexpr int kQuadsPerPartial = kQuads;
  using Partial = I32;
  static JITNEY_INLINE I32 add(I32 partial, U8 weights, I8 values) {
    return bits_as<I32>(
        _mm512_dpbusd_epi32(bits_as<Raw>(partial), bits_as<Raw>(weights), bits_as<Raw>(values)));
  }
#elif defined(__AVX2__)
  // The pair multiply saturates at 16 bits. Narrow weights leave room to add several results
  // there. 8-bit weights leave none even for one, so their sign moves over to the activation.
  static constexpr bool kSigned = Bits == 8;
  static constexpr int kQuadsPerPartial = Bits <= 4 || Bits >= 7 ? kQuads : 1 << (7 - Bits);
  using Partial = std::conditional_t<Bits <= 6, I16, I32>;
  static JITNEY_INLINE Partial add(Partial partial, U8 weights, I8 values) {
    Raw w = bits_as<Raw>(weights);
    Raw a = bits_as<Raw>(values);
    if constexpr (kSigned) {
      w = bits_as<Raw>(weights ^ 0x80);
#ifdef __AVX512F__
      a = _mm512_mask_sub_epi8(a, _mm512_movepi8_mask(w), Raw{}, a);
#else
      a = _mm256_sign_epi8(a, w);
#endif
      w = JITNEY_MM(abs_epi8)(w);
    }
    const I16 pairs = bits_as<I16>(JITNEY_MM(maddubs_epi16)(w, a));
    if constexpr (Bits <= 6) {
      return partial + pairs;
    } else {
      return partial + multiply_add_pairs(pairs, splat<I16>(1));
    }
  }
#else
  static constexpr bool kSigned = false;
  static constexpr int kQuadsPerPartial = kQuads;
  using Partial = I32;
  static JITNEY_INLINE I32 add(I32 partial, U8 weights, I8 values) {
    const U16 w = bits_as<U16>(weights);
    const I16 even = bits_as<I16>(w & 0xFF) * (bits_as<I16>(bits_as<U16>(values) << 8) >> 8);
    const I16 odd = bits_as<I16>(w >> 8) * (bits_as<I16>(values) >> 8);
    const auto widen = [](I16 v) JITNEY_LAMBDA {
      return (bits_as<I32>(bits_as<U32>(v) << 16) >> 16) + (bits_as<I32>(v) >> 16);
    };
    return partial + widen(even) + widen(odd);
  }
#endif
};

constexpr int kProductRows = kIsa == cpu::Isa::generic ? 2 : 4;
constexpr int kProductBlocks = kIsa >= cpu::Isa::avx512 ? 4 : 1;

// Rows of `input` times blocks of `layer`. The output's column 0 is the layer's channel 0.
struct IntegerProduct {
  const quantized::Layer& layer;
  const RoundedRows& input;
  float* output;
  int64_t output_stride;
};

template <int Bits, int Rows, int Blocks>
__attribute__((noinline)) void integer_tile(const IntegerProduct& p, int64_t row, int64_t block) {
  using D = Dot<Bits>;
  constexpr int kVectors = Blocks * kVectorsPerLine;
  constexpr int64_t kTileBytes = Bits * quantized::kLineBytes;
  constexpr bool kNarrowPartials = sizeof(Lane<typename D::Partial>) == 2;
  const auto each = [](const auto& body) JITNEY_LAMBDA {
    unrolled<Rows * kVectors>([&](auto i) JITNEY_LAMBDA { body(i / kVectors, i % kVectors); });
  };
  const Segments shape = p.input.shape;
  const int64_t block_bytes = shape.padded_depth / kChunk * kTileBytes;
  const uint8_t* tile = p.layer.tiles + block * block_bytes;
  const float* scales = p.layer.scales + block * shape.weight_groups * kBlock;
  const int8_t* codes = p.input.codes(row);
  const int8_t* const codes_end = codes + shape.padded_depth;
  const RoundedRows::Segment* segment = p.input.segments(row);

  F32 total[Rows][kVectors] = {};
  for (int64_t left_in_group = shape.per_weight_group; codes < codes_end; ++segment) {
    I32 sum[Rows][kVectors];
    each([&](int r, int v) JITNEY_LAMBDA {
      sum[r][v] = D::kSigned ? I32{} : splat<I32>(segment[r * shape.count].correction);
    });
    const int8_t* const segment_end = codes + min<int64_t>(shape.length, codes_end - codes);
    do {
      if constexpr (Rows == 1) {  // Nothing else hides the memory's latency.
        unrolled<Blocks * Bits>([&](auto i) JITNEY_LAMBDA {
          prefetch(tile, i / Bits * block_bytes + i % Bits * 64 + 2048);
        });
      }
      I16 partial[Rows][kVectors];
      unrolled<kQuads>([&](auto quad) JITNEY_LAMBDA {
        U8 weights[kVectors];
        unrolled<kVectors>([&](auto v) JITNEY_LAMBDA {
          weights[v] = unpack_quad<Bits, quad()>(tile + v / kVectorsPerLine * block_bytes +
                                                 v % kVectorsPerLine * kVectorBytes);
        });
        each([&](int r, int v) JITNEY_LAMBDA {
          const I8 values =
              bits_as<I8>(splat<I32>(load<int32_t>(codes + r * shape.padded_depth + 4 * quad)));
          if constexpr (kNarrowPartials) {
            partial[r][v] =
                D::add(quad % D::kQuadsPerPartial == 0 ? I16{} : partial[r][v], weights[v], values);
            pin(partial[r][v]);
            if ((quad + 1) % D::kQuadsPerPartial != 0) return;
            sum[r][v] += multiply_add_pairs(partial[r][v], splat<I16>(1));
          } else {
            sum[r][v] = D::add(sum[r][v], weights[v], values);
            pin(sum[r][v]);
          }
        });
      });
      tile += kTileBytes;
      codes += kChunk;
    } while (codes < segment_end);

    each([&](int r, int v) JITNEY_LAMBDA {
      const F32 scale = load<F32>(scales + v / kVectorsPerLine * shape.weight_groups * kBlock +
                                  v % kVectorsPerLine * kLanes);
      total[r][v] =
          fma(convert<float>(sum[r][v]), scale * segment[r * shape.count].scale, total[r][v]);
    });
    if (--left_in_group == 0) {
      left_in_group = shape.per_weight_group;
      scales += kBlock;
    }
  }

  const int64_t columns = p.layer.outputs - block * kBlock;
  const float* bias = p.layer.bias;
  float* output = p.output + row * p.output_stride + block * kBlock;
  const int64_t stride = p.output_stride;
  for (int v = 0; v < kVectors && v * kLanes < columns; ++v) {
    const int64_t count = columns - v * kLanes;
    const F32 offset = bias ? load<F32>(bias + block * kBlock + v * kLanes, count) : F32{};
    for (int r = 0; r < Rows; ++r)
      store(output + r * stride + v * kLanes, total[r][v] + offset, count);
  }
}

inline void activate(quantized::Activation activation, float* values, int64_t count) {
  const auto apply = [&](const auto& function) JITNEY_LAMBDA {
    for (int64_t i = 0; i < count; i += kLanes) {
      store(values + i, function(load<F32>(values + i, count - i)), count - i);
    }
  };
  switch (activation) {
    case quantized::Activation::none:
      return;
    case quantized::Activation::relu:
      return apply([](F32 x) JITNEY_LAMBDA { return max(x, F32{}); });
    case quantized::Activation::relu6:
      return apply([](F32 x) JITNEY_LAMBDA { return min(max(x, F32{}), splat<F32>(6)); });
    case quantized::Activation::gelu:
      return apply([](F32 x) JITNEY_LAMBDA { return gelu(x); });
    case quantized::Activation::gelu_tanh:
      return apply([](F32 x) JITNEY_LAMBDA { return gelu_tanh(x); });
    case quantized::Activation::silu:
      return apply([](F32 x) JITNEY_LAMBDA { return silu(x); });
  }
}

// Computes rows [first_row, end_row) of blocks [first_block, end_block), with the activation.
inline void multiply_integers(const IntegerProduct& p, int64_t first_row, int64_t end_row,
                              int64_t first_block, int64_t end_block) {
  with_constant<2, 8>(p.layer.bits, [&](auto bits) {
    const auto run_blocks = [&](auto blocks, int64_t block) {
      for (int64_t row = first_row; row < end_row; row += kProductRows) {
        with_constant<1, kProductRows>(min<int64_t>(kProductRows, end_row - row), [&](auto rows) {
          integer_tile<bits(), rows(), blocks()>(p, row, block);
        });
      }
    };
    int64_t block = first_block;
    for (; block + kProductBlocks <= end_block; block += kProductBlocks) {
      run_blocks(std::integral_constant<int, kProductBlocks>{}, block);
    }
    for (; block < end_block; ++block) run_blocks(std::integral_constant<int, 1>{}, block);
  });
  const int64_t first = first_block * kBlock;
  for (int64_t row = first_row; row < end_row; ++row) {
    activate(p.layer.activation, p.output + row * p.output_stride + first,
             min(end_block * kBlock, p.layer.outputs) - first);
  }
}

// As many rows as stay in L2 while the weights stream past.
inline int64_t rows_per_pass(const Segments& shape) {
  return min<int64_t>(max<int64_t>(192 * 1024 / shape.padded_depth / 16 * 16, 16), 64);
}

// Below this many multiply-adds, waking another thread costs more than it saves.
constexpr int64_t kIntegerWorkForThreads = 250'000;

}  // namespace jitney::JITNEY_ISA
