// The packed linear layer. docs/quantization.md has the format, and how activations are rounded.
#pragma once

#include "ops/kernels/cuda/element.h"
#include "ops/kernels/quantized/kernel.h"

namespace jitney::cuda {

using quantized::kBlock;
using quantized::kChunk;

// Four codes, one to a byte.
using Quad = uint32_t;
constexpr int kQuads = kChunk / 4;

// What one instruction loads.
template <class T>
struct alignas(16) Four {
  T at[4];
};

// Rounds activations. A block takes one long group of a row, or several short ones.
struct RoundRows {
  static constexpr int kThreads = 256;
  static constexpr int kChunks = kThreads / kQuads;
  // Magnitudes as bits, which put NaN above all else.
  struct Shared {
    uint32_t of_quad[kThreads], of_chunk[kChunks];
  };

  int64_t depth, group;  // The group is a multiple of kChunk.
  const float* input;    // [rows, depth]
  // Either the codes and their scales, or the values that they stand for.
  Quad* codes;    // [rows, chunks, kQuads]
  float* scales;  // [rows, chunks]
  float* values;  // [rows, depth]

  [[nodiscard]] JITNEY_HOST_DEVICE int64_t span() const {
    return group >= 4 * kThreads ? group : 4 * kThreads / group * group;
  }
  [[nodiscard]] JITNEY_HOST_DEVICE int64_t blocks_in_row() const { return ceil_div(depth, span()); }

  JITNEY_HOST_DEVICE void operator()(int64_t block, Shared& shared) const {
    const int64_t row = block / blocks_in_row();
    const int64_t begin = block % blocks_in_row() * span();
    const int64_t chunks = ceil_div(depth, kChunk);
    const int64_t end = smaller(begin + span(), chunks * kChunk);
    const auto value = [&](int64_t k) { return k < depth ? input[row * depth + k] : 0; };
    each_thread<kThreads>([&](int thread) {
      uint32_t largest = 0;
      for (int64_t k = begin + 4 * thread; k < end; k += 4 * kThreads) {
        for (int i = 0; i < 4; ++i) raise(largest, same_bits<uint32_t>(fabsf(value(k + i))));
      }
      shared.of_quad[thread] = largest;
    });
    each_thread<kThreads>([&](int chunk) {
      if (chunk >= kChunks) return;
      uint32_t largest = 0;
      for (int q = 0; q < kQuads; ++q) raise(largest, shared.of_quad[chunk * kQuads + q]);
      shared.of_chunk[chunk] = largest;
    });
    each_thread<kThreads>([&](int thread) {
      if (begin + 4 * thread >= end) return;
      const auto count = static_cast<int>(smaller<int64_t>(group / kChunk, kChunks));
      uint32_t bits = 0;
      for (int i = 0; i < count; ++i)
        raise(bits, shared.of_chunk[thread / kQuads / count * count + i]);
      const auto largest = same_bits<float>(bits);
      const bool finite = std::isfinite(largest);
      const float scale = finite ? largest / 127 : NAN;
      const float inverse = 127 / fmaxf(largest, 0x1p-120F);
      for (int64_t k = begin + 4 * thread; k < end; k += 4 * kThreads) {
        Quad quad = 0;
        for (int i = 0; i < 4; ++i) {
          const float code = finite ? rintf(value(k + i) * inverse) : 0;
          quad |= (static_cast<Quad>(static_cast<int>(code)) & 0xFF) << (8 * i);
          if (values != nullptr && k + i < depth) values[row * depth + k + i] = code * scale;
        }
        if (codes == nullptr) continue;
        codes[row * chunks * kQuads + k / 4] = quad;
        if (k % kChunk == 0) scales[row * chunks + k / kChunk] = scale;
      }
    });
  }

 private:
  static JITNEY_HOST_DEVICE void raise(uint32_t& largest, uint32_t other) {
    if (other > largest) largest = other;
  }
};

// Both arrays are aligned to 16 bytes.
struct PackedWeights {
  int64_t outputs, depth, groups;
  uint32_t chunks_in_group;
  const Four<Quad>* tiles;
  const Four<float>* scales;

  // A chunk of four neighbouring outputs, which are the `quarter` of a block.
  template <int Bits>
  struct Piece {
    Quad codes[4][kQuads] = {};  // Signed.
    Four<float> scales;

    JITNEY_HOST_DEVICE Piece(const PackedWeights& w, int64_t block, uint32_t chunk, int quarter)
        : scales(w.scales[(block * w.groups + chunk / w.chunks_in_group) * 4 + quarter]) {
      const Four<Quad>* tile = w.tiles + (block * ceil_div(w.depth, kChunk) + chunk) * Bits * 4;
      Four<Quad> lines[Bits];
      for (int i = 0; i < Bits; ++i) lines[i] = tile[4 * i + quarter];
      JITNEY_GPU_UNROLL(4)
      for (int lane = 0; lane < 4; ++lane) {
        JITNEY_GPU_UNROLL(8)
        for (int q = 0; q < kQuads; ++q) {
          const Quad stored = plane<8>(lines, lane, q) | plane<4>(lines, lane, q) |
                              plane<2>(lines, lane, q) | plane<1>(lines, lane, q);
          // Takes the offset out of each byte. Adding 128 - offset never carries into the next.
          codes[lane][q] = (stored + (128U - (1U << (Bits - 1))) * 0x01010101U) ^ 0x80808080U;
        }
      }
    }

    template <int Width>
    static JITNEY_HOST_DEVICE Quad plane(const Four<Quad>* lines, int lane, int q) {
      constexpr int kBelow = Bits & ~(2 * Width - 1);  // Lines before it, and bits below it.
      constexpr Quad kMask = ((1U << Width) - 1) * 0x01010101U;
      if constexpr ((Bits & Width) == 0) {
        return 0;
      } else {
        return ((lines[kBelow + q * Width / 8].at[lane] >> (q * Width % 8)) & kMask) << kBelow;
      }
    }
  };
};

// The product for few rows, which reads the weights as they are packed. A block of threads takes a
// block of outputs for `Rows` rows.
template <int Bits, int Rows>
struct PackedProduct {
  static constexpr int kThreads = 256;
  static constexpr int kSlices = kThreads / 4;
  struct Shared {
    Four<float> parts[Rows][kThreads + 4];  // The padding puts each row in other banks.
  };

  PackedWeights weights;
  int64_t rows;
  const Four<Quad>* codes;
  const float* scales;
  const float* bias;  // Optional.
  float* output;      // [rows, outputs]

  [[nodiscard]] int64_t blocks() const {
    return ceil_div(weights.outputs, kBlock) * ceil_div(rows, Rows);
  }

  JITNEY_HOST_DEVICE void operator()(int64_t index, Shared& shared) const {
    const int64_t block = index / ceil_div(rows, Rows);
    const int64_t first = index % ceil_div(rows, Rows) * Rows;
    const int64_t chunks = ceil_div(weights.depth, kChunk);
    each_thread<kThreads>([&](int thread) {
      Four<float> sums[Rows] = {};
      JITNEY_GPU_UNROLL(2)
      for (uint32_t chunk = thread / 4; chunk < chunks; chunk += kSlices) {
        const PackedWeights::Piece<Bits> piece(weights, block, chunk, thread % 4);
        JITNEY_GPU_UNROLL(8)
        for (int r = 0; r < Rows; ++r) {
          const int64_t at = smaller(first + r, rows - 1) * chunks + chunk;
          const Four<Quad> x[] = {codes[2 * at], codes[2 * at + 1]};
          const float scale = scales[at];
          for (int lane = 0; lane < 4; ++lane) {
            int32_t exact = 0;
            for (int q = 0; q < kQuads; ++q) {
              exact = dot(piece.codes[lane][q], x[q / 4].at[q % 4], exact);
            }
            sums[r].at[lane] += static_cast<float>(exact) * piece.scales.at[lane] * scale;
          }
        }
      }
      for (int r = 0; r < Rows; ++r) shared.parts[r][thread] = sums[r];
    });
    each_thread<kThreads>([&](int thread) {
      const int r = thread / int{kBlock};
      const int lane = thread % int{kBlock};
      const int64_t column = block * kBlock + lane;
      if (r >= Rows || first + r >= rows || column >= weights.outputs) return;
      float sum = 0;
      for (int s = 0; s < kSlices; ++s) sum += shared.parts[r][4 * s + lane / 4].at[lane % 4];
      output[(first + r) * weights.outputs + column] = sum + (bias == nullptr ? 0 : bias[column]);
    });
  }

 private:
  static JITNEY_HOST_DEVICE int32_t dot(Quad a, Quad b, int32_t sum) {
#ifdef __CUDA_ARCH__
    return __dp4a(static_cast<int>(a), static_cast<int>(b), sum);
#else
    for (int i = 0; i < 32; i += 8) {
      sum += static_cast<int8_t>(a >> i) * static_cast<int8_t>(b >> i);
    }
    return sum;
#endif
  }
};

// The weights as floats, transposed. An element is one piece.
template <int Bits>
struct Unpack {
  PackedWeights weights;
  Four<float>* matrix;  // [depth, outputs], where both include their padding.

  JITNEY_HOST_DEVICE void operator()(int64_t index) const {
    const int64_t quarters = 4 * ceil_div(weights.outputs, kBlock);
    const int64_t chunk = index / quarters;
    const int64_t column = index % quarters;
    const PackedWeights::Piece<Bits> piece(weights, column / 4, chunk,
                                           static_cast<int>(column % 4));
    JITNEY_GPU_UNROLL(32)
    for (int k = 0; k < kChunk; ++k) {
      Four<float> values{};
      for (int lane = 0; lane < 4; ++lane) {
        const auto code = static_cast<int8_t>(piece.codes[lane][k / 4] >> (k % 4 * 8));
        values.at[lane] = static_cast<float>(code) * piece.scales.at[lane];
      }
      matrix[(chunk * kChunk + k) * quarters + column] = values;
    }
  }
};

}  // namespace jitney::cuda
