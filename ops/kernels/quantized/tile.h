// The integer product for a few rows and blocks, straight from the packed weights.
#pragma once

#include "ops/kernels/quantized/operands.h"
#include "ops/kernels/quantized/unpack.h"

namespace jitney::JITNEY_ISA {

// Sums of products of unsigned weight codes and signed activation codes, four to a lane.
template <int Bits>
struct Dot {
#ifdef __AVX512VNNI__
  static constexpr bool kSigned = false;
  static constexpr int kQuadsPerPartial = kQuads;
  using Partial = I32;
  static JITNEY_INLINE I32 add(I32 partial, U8 weights, I8 values) {
    // With the intrinsic, GCC copies sums from register to register, and spills some.
    asm("vpdpbusd %2, %1, %0" : "+v"(partial) : "v"(weights), "v"(values));
    return partial;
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

// Weights that are needed next. A tile fetches some, `step` bytes for each line of one block.
struct Ahead {
  const uint8_t* from;
  int64_t step;
};

template <int Bits, int Rows, int Blocks>
__attribute__((noinline)) void integer_tile(const IntegerProduct& p, int64_t row, int64_t block,
                                            Ahead ahead) {
  using D = Dot<Bits>;
  constexpr int kVectors = Blocks * kVectorsPerLine;
  constexpr int64_t kTileBytes = Bits * quantized::kLineBytes;
  constexpr bool kNarrowPartials = sizeof(Lane<typename D::Partial>) == 2;
  const auto each = [](const auto& body) JITNEY_LAMBDA {
    unrolled<Rows * kVectors>([&](auto i) JITNEY_LAMBDA { body(i / kVectors, i % kVectors); });
  };
  const Segments shape = p.shape;
  const int64_t block_bytes = shape.padded_depth / kChunk * kTileBytes;
  const uint8_t* tile = p.layer.tiles + block * block_bytes;
  const float* scales = p.layer.scales + block * shape.weight_groups * kBlock;
  const Row* rows = p.rows + row;
  if constexpr (Rows > 1 &&
                Blocks > 1) {  // Results go down the output, which the CPU does not foresee.
    each([&](int r, int v) JITNEY_LAMBDA {
      const int64_t at = (row + r) * p.result.outputs + (block + v) * kBlock;
      prefetch(p.result.output, at);
    });
  }

  F32 totals[Rows][kVectors];
  each([&](int r, int v) JITNEY_LAMBDA { totals[r][v] = F32{}; });
  for (int64_t s = 0, left_in_group = shape.per_weight_group; s < shape.count; ++s) {
    const int64_t place = p.place(s);
    I32 sum[Rows][kVectors];
    each([&](int r, int v) JITNEY_LAMBDA {
      sum[r][v] = D::kSigned ? I32{} : splat<I32>(rows[r].segments[place].correction);
    });
    int64_t k = place * shape.length;
    const int64_t end = k + shape.length_of(s);
    do {
      if constexpr (Rows == 1) {  // Nothing else hides the memory's latency.
        unrolled<Blocks * Bits>([&](auto i) JITNEY_LAMBDA {
          prefetch(tile, i / Bits * block_bytes + i % Bits * 64 + 2048);
        });
      } else if constexpr (Blocks > 1) {
        unrolled<Bits>([&](auto) JITNEY_LAMBDA {
          __builtin_prefetch(ahead.from, 0, 2);
          ahead.from += ahead.step;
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
      hide(k);  // Or the pointers are worked out anew for each segment.
    } while (k < end);

    auto* total = totals;
    // Where they do not fit beside the sums, the compiler is kept from trying.
    if constexpr (4 * Rows * kVectors > kRegisters) hide(total);
    F32 scale[kVectors];
    unrolled<kVectors>([&](auto v) JITNEY_LAMBDA {
      scale[v] = load<F32>(scales + v / kVectorsPerLine * shape.weight_groups * kBlock +
                           v % kVectorsPerLine * kLanes);
    });
    unrolled<Rows>([&](auto r) JITNEY_LAMBDA {
      const float own = rows[r].segments[place].scale;
      unrolled<kVectors>([&](auto v) JITNEY_LAMBDA {
        total[r][v] = fma(convert<float>(sum[r][v]), scale[v] * own, total[r][v]);
      });
    });
    if (--left_in_group == 0) {
      left_in_group = shape.per_weight_group;
      scales += kBlock;
    }
  }

  p.finish(totals[0], row, Rows, block, Blocks);
}

}  // namespace jitney::JITNEY_ISA
