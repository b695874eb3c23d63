// The integer product's microkernel. It keeps the accumulators of a few rows and blocks in
// registers, and unpacks the weights as it reads them.
#pragma once

#include "ops/kernels/quantized/operands.h"
#include "ops/kernels/quantized/unpack.h"

namespace jitney::JITNEY_ISA {

// Accumulates dot products of unsigned weight codes and signed activation codes, four per lane.
template <int Bits>
struct Dot {
#ifdef __AVX512VNNI__
  static constexpr bool kSigned = false;
  static constexpr int kQuadsPerPartial = kQuads;
  using Partial = I32;
  static JITNEY_INLINE I32 add(I32 partial, U8 weights, I8 values) {
    // With the intrinsic, GCC copies accumulators between registers and spills some.
    asm("vpdpbusd %2, %1, %0" : "+v"(partial) : "v"(weights), "v"(values));
    return partial;
  }
#elif defined(__AVX2__)
  // vpmaddubsw saturates at 16 bits. With narrow weights, several of its results can be added in 16
  // bits. With unsigned 8-bit weights even one could saturate, so those are made signed, and their
  // sign is moved to the activation.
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

constexpr int kMicrokernelRows = kIsa == cpu::Isa::generic ? 2 : 4;
constexpr int kMicrokernelBlocks = kIsa >= cpu::Isa::avx512 ? 4 : 1;

// The weights of the next call. The microkernel prefetches from `from`, and advances by `step`
// bytes for each line of one block that it reads.
struct Prefetch {
  const uint8_t* from;
  int64_t step;
};

template <int Bits, int Rows, int Blocks>
__attribute__((noinline)) void integer_microkernel(const IntegerProduct& p, int64_t row,
                                                   int64_t block, Prefetch upcoming) {
  using D = Dot<Bits>;
  constexpr int kVectors = Blocks * kVectorsPerLine;
  constexpr int64_t kTileBytes = Bits * quantized::kLineBytes;
  constexpr bool kNarrowPartials = sizeof(Lane<typename D::Partial>) == 2;
  const auto for_each_accumulator = [](const auto& body) JITNEY_LAMBDA {
    unrolled<Rows * kVectors>([&](auto i) JITNEY_LAMBDA { body(i / kVectors, i % kVectors); });
  };
  const SegmentLayout layout = p.layout;
  const int64_t block_bytes = layout.padded_k_size / kChunk * kTileBytes;
  const uint8_t* tile = p.layer.tiles + block * block_bytes;
  const float* scales = p.layer.scales + block * layout.weight_groups * kBlock;
  const QuantizedRow* rows = p.rows + row;
  // The stores go down columns of the output, which the hardware prefetcher does not predict.
  if constexpr (Rows > 1 && Blocks > 1) {
    for_each_accumulator([&](int r, int v) JITNEY_LAMBDA {
      const int64_t at = (row + r) * p.epilogue.outputs + (block + v) * kBlock;
      prefetch(p.epilogue.output, at);
    });
  }

  F32 totals[Rows][kVectors];
  for_each_accumulator([&](int r, int v) JITNEY_LAMBDA { totals[r][v] = F32{}; });
  for (int64_t s = 0, left_in_group = layout.segments_per_weight_group; s < layout.count; ++s) {
    const int64_t segment_offset = p.segment_offset(s);
    I32 sum[Rows][kVectors];
    for_each_accumulator([&](int r, int v) JITNEY_LAMBDA {
      sum[r][v] = D::kSigned ? I32{} : splat<I32>(rows[r].segments[segment_offset].correction);
    });
    int64_t k = segment_offset * layout.length;
    const int64_t end = k + layout.length_of(s);
    do {
      if constexpr (Rows == 1) {  // One row has too little arithmetic to hide memory latency.
        unrolled<Blocks * Bits>([&](auto i) JITNEY_LAMBDA {
          prefetch(tile, i / Bits * block_bytes + i % Bits * 64 + 2048);
        });
      } else if constexpr (Blocks > 1) {
        unrolled<Bits>([&](auto) JITNEY_LAMBDA {
          __builtin_prefetch(upcoming.from, 0, 2);
          upcoming.from += upcoming.step;
        });
      }
      I16 partial[Rows][kVectors];
      unrolled<kQuads>([&](auto quad) JITNEY_LAMBDA {
        U8 weights[kVectors];
        unrolled<kVectors>([&](auto v) JITNEY_LAMBDA {
          weights[v] = unpack_quad<Bits, quad()>(tile + v / kVectorsPerLine * block_bytes +
                                                 v % kVectorsPerLine * kVectorBytes);
        });
        for_each_accumulator([&](int r, int v) JITNEY_LAMBDA {
          const I8 values = bits_as<I8>(splat<I32>(load<int32_t>(rows[r].codes + k + 4 * quad)));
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
      k += kChunk;
      hide(k);  // Otherwise the compiler recomputes the row pointers for each segment.
    } while (k < end);

    auto* total = totals;
    // If the float totals do not fit in registers beside the integer sums, keep them in memory.
    if constexpr (4 * Rows * kVectors > kRegisters) hide(total);
    F32 scale[kVectors];
    unrolled<kVectors>([&](auto v) JITNEY_LAMBDA {
      scale[v] = load<F32>(scales + v / kVectorsPerLine * layout.weight_groups * kBlock +
                           v % kVectorsPerLine * kLanes);
    });
    unrolled<Rows>([&](auto r) JITNEY_LAMBDA {
      const float row_scale = rows[r].segments[segment_offset].scale;
      unrolled<kVectors>([&](auto v) JITNEY_LAMBDA {
        total[r][v] = fma(convert<float>(sum[r][v]), scale[v] * row_scale, total[r][v]);
      });
    });
    if (--left_in_group == 0) {
      left_in_group = layout.segments_per_weight_group;
      scales += kBlock;
    }
  }

  p.write_output(totals[0], row, Rows, block, Blocks);
}

}  // namespace jitney::JITNEY_ISA
