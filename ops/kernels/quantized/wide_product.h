// The integer product for many rows of 8-bit weights on AVX2, which has no exact byte multiply.
//
// Both sides are widened to 16 bits, and Winograd's inner product halves the multiplications:
//   w0 a0 + w2 a2 = (w0 + a2)(w2 + a0) - w0 w2 - a0 a2
// The last two terms depend on one side each, so they are summed once. The integers, and the order
// in which they are scaled and added, are those of integer_microkernel: results are bit-identical.
#pragma once

#include "ops/kernels/quantized/operands.h"
#include "ops/kernels/quantized/unpack.h"

namespace jitney::JITNEY_ISA {

class WideProduct {
  static constexpr int kVectors = kVectorsPerLine;
  static constexpr int kRows = 4;
  static constexpr int64_t kSlab = SegmentLayout::kMaxLength;

 public:
  // With fewer rows, widening the weights costs more than it saves.
  static constexpr int64_t kMinRows = 24;

  WideProduct(const IntegerProduct& product, int64_t rows)
      : p_(product),
        layout_(product.layout),
        rows_(rows),
        values_(rows * layout_.padded_k_size),
        segments_(rows * layout_.count),
        totals_(rows * kVectors) {
    for (int64_t row = 0; row < rows; ++row) widen_row(row);
  }

  void run(int64_t block) const {
    std::memset(totals_.data(), 0, rows_ * kVectors * sizeof(F32));
    Slab slab;
    for (slab.first = 0; slab.first < layout_.count; slab.first += slab.count) {
      slab.count = min(kSlab / layout_.length, layout_.count - slab.first);
      widen_weights(block, slab);
      for (int64_t row = 0; row < rows_; row += kRows) {
        // The stores go down a column of the output, which the hardware prefetcher does not
        // predict.
        for (int64_t r = row; slab.first == 0 && r < row + kRows; ++r) {
          prefetch(p_.epilogue.output, r * p_.epilogue.outputs + block * kBlock + kBlock - 1);
        }
        with_constant<1, kRows>(min<int64_t>(kRows, rows_ - row),
                                [&](auto rows) { multiply<rows()>(slab, row); });
      }
    }
    p_.write_output(totals_.data(), 0, rows_, block, 1);
  }

 private:
  // Consecutive segments of one block's weights, widened to 16 bits.
  struct Slab {
    struct Quad {
      I16 low[kVectors], high[kVectors];  // (w0, w1) and (w2, w3) of each channel.
    };
    Quad quads[kSlab / 4];
    I32 weight_terms[kSlab / kChunk][kVectors];
    F32 scales[kSlab / kChunk][kVectors];
    int64_t first, count;
  };

  void widen_row(int64_t row) const {
    int16_t* to = values_.data() + row * layout_.padded_k_size;
    for (int64_t s = 0; s < layout_.count; ++s) {
      const int8_t* from = p_.rows[row].codes + p_.segment_offset(s) * layout_.length;
      I32 twice_activation_term{};
      for (int64_t remaining = layout_.length_of(s); remaining > 0; remaining -= kSize<I16>) {
#ifdef __AVX2__
        const I16 a =
            bits_as<I16>(JITNEY_MM(cvtepi8_epi16)(load<Vec<long long, kLanes / 4>>(from)));
#else
        const I16 a = convert<int16_t>(load<Vec<int8_t, kSize<I16>>>(from));
#endif
        const I32 pairs = bits_as<I32>(a);
        twice_activation_term +=
            multiply_add_pairs(a, bits_as<I16>(shuffle<[](int i) { return i ^ 1; }>(pairs, pairs)));
        store(to, a);
        from += kSize<I16>;
        to += kSize<I16>;
      }
      const Segment& original = p_.rows[row].segments[p_.segment_offset(s)];
      segments_.data()[row * layout_.count + s] = {
          original.scale, original.correction - sum_lanes(twice_activation_term) / 2};
    }
  }

  void widen_weights(int64_t block, Slab& slab) const {
    const uint8_t* line =
        p_.layer.tiles + (block * layout_.padded_k_size + slab.first * layout_.length) * kBlock;
    Slab::Quad* quad = slab.quads;
    for (int64_t s = 0; s < slab.count; ++s) {
      I32 products[kVectors] = {};
      for (int64_t remaining = layout_.length_of(slab.first + s); remaining > 0; remaining -= 4) {
        unrolled<kVectors>([&](auto v) JITNEY_LAMBDA {
          const U32 words = load<U32>(line + v * kVectorBytes);
          const I16 low = bits_as<I16>(pick_bytes<0, -1, 1, -1>(words));
          const I16 high = bits_as<I16>(pick_bytes<2, -1, 3, -1>(words));
          quad->low[v] = low;
          quad->high[v] = high;
          products[v] += multiply_add_pairs(low, high);
        });
        prefetch(line, kSlab * kBlock);
        line += quantized::kLineBytes;
        ++quad;
      }
      const int64_t group =
          block * layout_.weight_groups + (slab.first + s) / layout_.segments_per_weight_group;
      unrolled<kVectors>([&](auto v) JITNEY_LAMBDA {
        slab.weight_terms[s][v] = products[v];
        slab.scales[s][v] = load<F32>(p_.layer.scales + group * kBlock + v * kLanes);
      });
    }
  }

  template <int Rows>
  __attribute__((noinline)) void multiply(const Slab& slab, int64_t row) const {
    const auto for_each_accumulator = [](const auto& body) JITNEY_LAMBDA {
      unrolled<Rows * kVectors>([&](auto i) JITNEY_LAMBDA { body(i / kVectors, i % kVectors); });
    };
    const int64_t stride = layout_.padded_k_size;
    const int64_t count = layout_.count;
    const int16_t* values = values_.data() + row * stride + slab.first * layout_.length;
    const Segment* segment = segments_.data() + row * count + slab.first;
    F32* totals = totals_.data() + row * kVectors;
    const Slab::Quad* quad = slab.quads;
    for (int64_t s = 0; s < slab.count; ++s, ++segment) {
      I32 sum[Rows][kVectors];
      for_each_accumulator([&](int r, int v) JITNEY_LAMBDA {
        sum[r][v] = segment[r * count].correction - slab.weight_terms[s][v];
      });
      const Slab::Quad* const end = quad + layout_.length_of(slab.first + s) / 4;
      do {
        unrolled<4>([&](auto) JITNEY_LAMBDA {
          I16 low[kVectors];
          I16 high[kVectors];
          unrolled<kVectors>([&](auto v) JITNEY_LAMBDA {
            pin(low[v] = quad->low[v]);
            pin(high[v] = quad->high[v]);
          });
          for_each_accumulator([&](int r, int v) JITNEY_LAMBDA {
            const auto pair = [&](int k) JITNEY_LAMBDA {
              return bits_as<I16>(splat<I32>(load<int32_t>(values + r * stride + k)));
            };
            sum[r][v] += multiply_add_pairs(low[v] + pair(2), high[v] + pair(0));
            pin(sum[r][v]);
          });
          values += 4;
          ++quad;
        });
      } while (quad < end);
      for_each_accumulator([&](int r, int v) JITNEY_LAMBDA {
        F32& total = totals[r * kVectors + v];
        total = fma(convert<float>(sum[r][v]), slab.scales[s][v] * segment[r * count].scale, total);
      });
    }
  }

  const IntegerProduct& p_;
  const SegmentLayout layout_;
  int64_t rows_;
  Buffer<int16_t> values_;
  Buffer<Segment> segments_;
  Buffer<F32> totals_;
};

}  // namespace jitney::JITNEY_ISA
