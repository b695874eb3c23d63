// CUDA kernels of the quantized linear layer. docs/quantization.md specifies the packed weight
// format and how activations are quantized. A plain "block" is that format's kBlock output
// channels.
#pragma once

#include <array>

#include "ops/kernels/cuda/element.h"
#include "ops/kernels/quantized/kernel.h"

namespace jitney::cuda {

using quantized::kBlock;
using quantized::kChunk;

// Four codes, one to a byte.
using Quad = uint32_t;
constexpr int kQuads = kChunk / 4;

// Two words, which one instruction loads.
template <class T>
struct alignas(8) Pair {
  T at[2];
};

// A tensor core multiplies a tile of weights by this many rows.
constexpr int kRowsPerStep = 8;

// Quantizes activations. A thread block handles one long group of a row, or several short groups.
struct QuantizeRows {
  static constexpr int kThreads = 256;
  static constexpr int kChunks = kThreads / kQuads;
  // Magnitudes are compared as integers, so that NaN is the largest.
  struct Shared {
    uint32_t thread_max[kThreads], chunk_max[kChunks];
  };

  int64_t k_size, group;  // `group` is a multiple of kChunk.
  int64_t padded_rows;
  const float* input;  // [rows, K]
  Quad* codes;         // [chunks, padded_rows, kQuads]
  float* scales;       // [chunks, padded_rows]

  // How many values of a row a thread block handles.
  [[nodiscard]] JITNEY_HOST_DEVICE int64_t span() const {
    return group >= 4 * kThreads ? group : 4 * kThreads / group * group;
  }
  [[nodiscard]] JITNEY_HOST_DEVICE int64_t blocks_per_row() const {
    return ceil_div(k_size, span());
  }

  JITNEY_HOST_DEVICE void operator()(int64_t block, Shared& shared) const {
    const int64_t row = block / blocks_per_row();
    const int64_t begin = block % blocks_per_row() * span();
    const int64_t chunks = ceil_div(k_size, kChunk);
    const int64_t end = min_of(begin + span(), chunks * kChunk);
    const auto value = [&](int64_t k) { return k < k_size ? input[row * k_size + k] : 0; };
    for_each_thread<kThreads>([&](int thread) {
      uint32_t largest = 0;
      for (int64_t k = begin + 4 * thread; k < end; k += 4 * kThreads) {
        for (int i = 0; i < 4; ++i) update_max(largest, bits_as<uint32_t>(fabsf(value(k + i))));
      }
      shared.thread_max[thread] = largest;
    });
    for_each_thread<kThreads>([&](int chunk) {
      if (chunk >= kChunks) return;
      uint32_t largest = 0;
      for (int q = 0; q < kQuads; ++q) update_max(largest, shared.thread_max[chunk * kQuads + q]);
      shared.chunk_max[chunk] = largest;
    });
    for_each_thread<kThreads>([&](int thread) {
      if (begin + 4 * thread >= end) return;
      const auto count = static_cast<int>(min_of<int64_t>(group / kChunk, kChunks));
      uint32_t bits = 0;
      for (int i = 0; i < count; ++i)
        update_max(bits, shared.chunk_max[thread / kQuads / count * count + i]);
      const auto largest = bits_as<float>(bits);
      const bool finite = std::isfinite(largest);
      const float scale = finite ? largest / 127 : NAN;
      const float inverse = 127 / fmaxf(largest, 0x1p-120F);
      for (int64_t k = begin + 4 * thread; k < end; k += 4 * kThreads) {
        Quad quad = 0;
        for (int i = 0; i < 4; ++i) {
          const float code = finite ? rintf(value(k + i) * inverse) : 0;
          quad |= (static_cast<Quad>(static_cast<int>(code)) & 0xFF) << (8 * i);
        }
        const int64_t at = k / kChunk * padded_rows + row;
        codes[at * kQuads + thread % kQuads] = quad;
        if (k % kChunk == 0) scales[at] = scale;
      }
    });
  }

 private:
  static JITNEY_HOST_DEVICE void update_max(uint32_t& largest, uint32_t other) {
    if (other > largest) largest = other;
  }
};

// The matrix product on integer tensor cores, which read the packed weights directly. A thread
// block computes `Blocks` blocks of output channels for `Steps` * kRowsPerStep rows, and its warps
// take the chunks of K in turn. The order of the float sums is the same for every `Blocks` and
// `Steps`, so a row's result does not depend on the batch.
//
// A warp's lane 4 * g + t loads quads 2t and 2t + 1 of channels 2g and 2g + 1, and the same quads
// of row g. It receives the sums of those two channels for rows 2t and 2t + 1.
template <int Bits, int Blocks, int Steps>
struct PackedProduct {
  static constexpr int kWarps = 8;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kRows = Steps * kRowsPerStep;
  static constexpr int kChannels = Blocks * kBlock;
  struct Shared {
    Pair<float> partial_sums[kWarps][kRows][kChannels / 2];
  };

  int64_t outputs, rows, padded_rows;  // `padded_rows` is a multiple of kRows.
  uint32_t chunks, groups, chunks_per_group;
  const Pair<Quad>* tiles;
  const Pair<float>* weight_scales;
  const Pair<Quad>* codes;  // From QuantizeRows. Those of the padding rows may hold anything.
  const Pair<float>* scales;
  const float* bias;  // Optional.
  float* output;      // [rows, outputs]

  [[nodiscard]] int64_t blocks() const {
    return ceil_div(outputs, kChannels) * (padded_rows / kRows);
  }

  JITNEY_HOST_DEVICE void operator()(int64_t index, Shared& shared) const {
    const int64_t first_block = index / (padded_rows / kRows) * Blocks;
    const int64_t first_row = index % (padded_rows / kRows) * kRows;
    for_each_thread<kThreads>([&](int thread) {
      Pair<float> sums[Blocks][Steps][2] = {};
      accumulate(first_block, first_row, thread / 32, thread % 32, sums);
      JITNEY_GPU_UNROLL(32)
      for (int i = 0; i < Blocks * Steps * 2; ++i) {
        const int block = i / (2 * Steps);
        const int step = i / 2 % Steps;
        shared.partial_sums[thread / 32][step * kRowsPerStep + thread % 4 * 2 + i % 2]
                           [block * kBlock / 2 + thread % 32 / 4] = sums[block][step][i % 2];
      }
    });
    for_each_thread<kThreads>([&](int thread) {
      for (int i = thread; i < kRows * kChannels; i += kThreads) {
        const int64_t row = first_row + i / kChannels;
        const int64_t channel = first_block * kBlock + i % kChannels;
        if (row >= rows || channel >= outputs) continue;
        float sum = 0;
        for (const auto& part : shared.partial_sums) {
          sum += part[i / kChannels][i % kChannels / 2].at[i % 2];
        }
        output[row * outputs + channel] = sum + (bias == nullptr ? 0 : bias[channel]);
      }
    });
  }

 private:
  struct Weights {
    Pair<Quad> channels[2];  // Signed.
  };
  struct IntegerSums {
    int32_t at[2][2];  // By channel, then row.
  };

  JITNEY_HOST_DEVICE void accumulate(int64_t first_block, int64_t first_row, int warp, int lane,
                                     Pair<float> (&sums)[Blocks][Steps][2]) const {
    const Pair<Quad>* block_tiles[Blocks];
    const Pair<float>* block_scales[Blocks];
    for (int b = 0; b < Blocks; ++b) {
      const int64_t block = min_of(first_block + b, ceil_div(outputs, kBlock) - 1);
      block_tiles[b] = tiles + block * chunks * Bits * 8;
      block_scales[b] = weight_scales + block * groups * 8 + lane / 4;
    }
    // Small products wait for memory, so they keep the loads of several chunks in flight.
    constexpr int kAhead = Blocks * Steps <= 2 ? 4 : Blocks * Steps <= 8 ? 2 : 1;
    for (uint32_t first = warp; first < chunks; first += kWarps * kAhead) {
      struct {
        Weights weights[Blocks];
        Pair<float> weight_scales[Blocks], scales[Steps];
        Pair<Quad> codes[Steps];
      } loaded[kAhead];
      JITNEY_GPU_UNROLL(4)
      for (int i = 0; i < kAhead; ++i) {
        const uint32_t chunk = min_of(first + i * kWarps, chunks - 1);
        const int64_t at = chunk * padded_rows + first_row;
        for (int b = 0; b < Blocks; ++b) {
          loaded[i].weights[b] = unpack(block_tiles[b] + int64_t{chunk} * Bits * 8, lane);
          loaded[i].weight_scales[b] = block_scales[b][chunk / chunks_per_group * 8];
        }
        for (int s = 0; s < Steps; ++s) {
          loaded[i].codes[s] = codes[(at + s * kRowsPerStep) * 4 + lane];
          loaded[i].scales[s] = scales[at / 2 + s * kRowsPerStep / 2 + lane % 4];
        }
      }
      JITNEY_GPU_UNROLL(4)
      for (int i = 0; i < kAhead; ++i) {
        const uint32_t chunk = first + i * kWarps;
        if (chunk >= chunks) break;
        JITNEY_GPU_UNROLL(16)
        for (int j = 0; j < Blocks * Steps; ++j) {
          const int b = j / Steps;
          const int s = j % Steps;
#ifdef __CUDA_ARCH__
          const IntegerSums exact = multiply(loaded[i].weights[b], loaded[i].codes[s]);
#else
          const IntegerSums exact =
              multiply(block_tiles[b] + int64_t{chunk} * Bits * 8,
                       codes + (chunk * padded_rows + first_row + s * kRowsPerStep) * 4, lane);
#endif
          for (int k = 0; k < 4; ++k) {
            float& sum = sums[b][s][k % 2].at[k / 2];
            sum = fmaf(
                static_cast<float>(exact.at[k / 2][k % 2]) * loaded[i].weight_scales[b].at[k / 2],
                loaded[i].scales[s].at[k % 2], sum);
          }
        }
      }
    }
  }

  static JITNEY_HOST_DEVICE Weights unpack(const Pair<Quad>* tile, int lane) {
    Weights result{};
    add_plane<8>(tile, lane, result);
    add_plane<4>(tile, lane, result);
    add_plane<2>(tile, lane, result);
    add_plane<1>(tile, lane, result);
    for (Pair<Quad>& channel : result.channels) {
      // Subtracts the offset from each byte. Adding 128 - offset never carries into the next byte.
      for (Quad& quad : channel.at) {
        quad = (quad + (128U - (1U << (Bits - 1))) * 0x01010101U) ^ 0x80808080U;
      }
    }
    return result;
  }

  template <int Width>
  static JITNEY_HOST_DEVICE void add_plane(const Pair<Quad>* tile, int lane, Weights& result) {
    constexpr int kBelow = Bits & ~(2 * Width - 1);  // The wider planes' lines, and their bits.
    constexpr Quad kMask = ((1U << Width) - 1) * 0x01010101U;
    if constexpr ((Bits & Width) != 0) {
      const int bit = lane % 4 * 2 * Width;
      for (int q = 0; q < 2; ++q) {
        const Pair<Quad> words = tile[(kBelow + bit / 8 + q * Width / 8) * 8 + lane / 4];
        for (int c = 0; c < 2; ++c) {
          result.channels[c].at[q] |= ((words.at[c] >> (bit % 8 + q * Width % 8)) & kMask)
                                      << kBelow;
        }
      }
    }
  }

#ifdef __CUDA_ARCH__
  static __device__ IntegerSums multiply(const Weights& w, Pair<Quad> x) {
    IntegerSums d{};
#if __CUDA_ARCH__ >= 800
    asm volatile(
        "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%10,%10,%10,%10};"
        : "=r"(d.at[0][0]), "=r"(d.at[0][1]), "=r"(d.at[1][0]), "=r"(d.at[1][1])
        : "r"(w.channels[0].at[0]), "r"(w.channels[1].at[0]), "r"(w.channels[0].at[1]),
          "r"(w.channels[1].at[1]), "r"(x.at[0]), "r"(x.at[1]), "r"(0));
#else
    for (int i = 0; i < 4; ++i) {
      asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
                   : "+r"(d.at[i / 2][0]), "+r"(d.at[i / 2][1])
                   : "r"(w.channels[i / 2].at[i % 2]), "r"(x.at[i % 2]));
    }
#endif
    return d;
  }
#else
  // What the tensor core gives one lane, from what the other lanes have loaded.
  static IntegerSums multiply(const Pair<Quad>* tile, const Pair<Quad>* step, int lane) {
    IntegerSums d{};
    for (int t = 0; t < 4; ++t) {
      const Weights w = unpack(tile, lane / 4 * 4 + t);
      for (int k = 0; k < 4; ++k) {
        const auto a = bits_as<std::array<int8_t, 8> >(w.channels[k / 2]);
        const auto b = bits_as<std::array<int8_t, 8> >(step[(lane % 4 * 2 + k % 2) * 4 + t]);
        for (int i = 0; i < 8; ++i) d.at[k / 2][k % 2] += a[i] * b[i];
      }
    }
    return d;
  }
#endif
};

}  // namespace jitney::cuda
