// CUDA kernels of the quantized linear layer. docs/quantization.md specifies the packed weight
// format and how activations are quantized. A plain "block" is that format's kBlock output
// channels.
#pragma once

#include "ops/kernels/cuda/element.h"
#include "ops/kernels/quantized/kernel.h"

namespace jitney::cuda {

using quantized::kBlock;
using quantized::kChunk;

// Four codes, one to a byte.
using Quad = uint32_t;
constexpr int kQuads = kChunk / 4;

// 16 bytes, which one instruction loads.
template <class T>
struct alignas(16) Vec4 {
  T at[4];
};

// Quantizes activations. A thread block handles one long group of a row, or several short groups.
struct QuantizeRows {
  static constexpr int kThreads = 256;
  static constexpr int kChunks = kThreads / kQuads;
  // Magnitudes are compared as integers, so that NaN is the largest.
  struct Shared {
    uint32_t thread_max[kThreads], chunk_max[kChunks];
  };

  int64_t k_size, group;  // `group` is a multiple of kChunk.
  const float* input;     // [rows, K]
  // The outputs: either `codes` and `scales`, or the dequantized `values`. The others are null.
  Quad* codes;    // [rows, chunks, kQuads]
  float* scales;  // [rows, chunks]
  float* values;  // [rows, K]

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
          if (values != nullptr && k + i < k_size) values[row * k_size + k + i] = code * scale;
        }
        if (codes == nullptr) continue;
        codes[row * chunks * kQuads + k / 4] = quad;
        if (k % kChunk == 0) scales[row * chunks + k / kChunk] = scale;
      }
    });
  }

 private:
  static JITNEY_HOST_DEVICE void update_max(uint32_t& largest, uint32_t other) {
    if (other > largest) largest = other;
  }
};

// Both arrays are aligned to 16 bytes.
struct PackedWeights {
  int64_t outputs, k_size, groups;
  uint32_t chunks_per_group;
  const Vec4<Quad>* tiles;
  const Vec4<float>* scales;

  // One chunk of the weights of four adjacent output channels, which are quarter `quarter` of a
  // block.
  template <int Bits>
  struct Fragment {
    Quad codes[4][kQuads] = {};  // Signed.
    Vec4<float> scales;

    JITNEY_HOST_DEVICE Fragment(const PackedWeights& w, int64_t block, uint32_t chunk, int quarter)
        : scales(w.scales[(block * w.groups + chunk / w.chunks_per_group) * 4 + quarter]) {
      const Vec4<Quad>* tile = w.tiles + (block * ceil_div(w.k_size, kChunk) + chunk) * Bits * 4;
      Vec4<Quad> lines[Bits];
      for (int i = 0; i < Bits; ++i) lines[i] = tile[4 * i + quarter];
      JITNEY_GPU_UNROLL(4)
      for (int lane = 0; lane < 4; ++lane) {
        JITNEY_GPU_UNROLL(8)
        for (int q = 0; q < kQuads; ++q) {
          const Quad stored = plane<8>(lines, lane, q) | plane<4>(lines, lane, q) |
                              plane<2>(lines, lane, q) | plane<1>(lines, lane, q);
          // Subtracts the offset from each byte. Adding 128 - offset never carries into the next
          // byte.
          codes[lane][q] = (stored + (128U - (1U << (Bits - 1))) * 0x01010101U) ^ 0x80808080U;
        }
      }
    }

    template <int Width>
    static JITNEY_HOST_DEVICE Quad plane(const Vec4<Quad>* lines, int lane, int q) {
      constexpr int kBelow = Bits & ~(2 * Width - 1);  // The wider planes' lines, and their bits.
      constexpr Quad kMask = ((1U << Width) - 1) * 0x01010101U;
      if constexpr ((Bits & Width) == 0) {
        return 0;
      } else {
        return ((lines[kBelow + q * Width / 8].at[lane] >> (q * Width % 8)) & kMask) << kBelow;
      }
    }
  };
};

// The matrix product for few rows, which reads the packed weights directly. A thread block computes
// one block of output channels for `Rows` rows.
template <int Bits, int Rows>
struct PackedProduct {
  static constexpr int kThreads = 256;
  static constexpr int kSlices = kThreads / 4;
  struct Shared {
    Vec4<float> partial_sums[Rows][kThreads + 4];  // The padding avoids bank conflicts.
  };

  PackedWeights weights;
  int64_t rows;
  const Vec4<Quad>* codes;
  const float* scales;
  const float* bias;  // Optional.
  float* output;      // [rows, outputs]

  [[nodiscard]] int64_t blocks() const {
    return ceil_div(weights.outputs, kBlock) * ceil_div(rows, Rows);
  }

  JITNEY_HOST_DEVICE void operator()(int64_t index, Shared& shared) const {
    const int64_t block = index / ceil_div(rows, Rows);
    const int64_t first = index % ceil_div(rows, Rows) * Rows;
    const int64_t chunks = ceil_div(weights.k_size, kChunk);
    for_each_thread<kThreads>([&](int thread) {
      Vec4<float> sums[Rows] = {};
      JITNEY_GPU_UNROLL(2)
      for (uint32_t chunk = thread / 4; chunk < chunks; chunk += kSlices) {
        const PackedWeights::Fragment<Bits> fragment(weights, block, chunk, thread % 4);
        JITNEY_GPU_UNROLL(8)
        for (int r = 0; r < Rows; ++r) {
          const int64_t at = min_of(first + r, rows - 1) * chunks + chunk;
          const Vec4<Quad> x[] = {codes[2 * at], codes[2 * at + 1]};
          const float scale = scales[at];
          for (int lane = 0; lane < 4; ++lane) {
            int32_t integer_sum = 0;
            for (int q = 0; q < kQuads; ++q) {
              integer_sum = dot(fragment.codes[lane][q], x[q / 4].at[q % 4], integer_sum);
            }
            sums[r].at[lane] += static_cast<float>(integer_sum) * fragment.scales.at[lane] * scale;
          }
        }
      }
      for (int r = 0; r < Rows; ++r) shared.partial_sums[r][thread] = sums[r];
    });
    for_each_thread<kThreads>([&](int thread) {
      const int r = thread / int{kBlock};
      const int lane = thread % int{kBlock};
      const int64_t column = block * kBlock + lane;
      if (r >= Rows || first + r >= rows || column >= weights.outputs) return;
      float sum = 0;
      for (int s = 0; s < kSlices; ++s)
        sum += shared.partial_sums[r][4 * s + lane / 4].at[lane % 4];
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

// Writes the weights as a transposed float matrix. Each element of work is one Fragment.
template <int Bits>
struct DequantizeWeights {
  PackedWeights weights;
  Vec4<float>* matrix;  // [K, outputs], where both include their padding.

  JITNEY_HOST_DEVICE void operator()(int64_t index) const {
    const int64_t quarters = 4 * ceil_div(weights.outputs, kBlock);
    const int64_t chunk = index / quarters;
    const int64_t column = index % quarters;
    const PackedWeights::Fragment<Bits> fragment(weights, column / 4, chunk,
                                                 static_cast<int>(column % 4));
    JITNEY_GPU_UNROLL(32)
    for (int k = 0; k < kChunk; ++k) {
      Vec4<float> values{};
      for (int lane = 0; lane < 4; ++lane) {
        const auto code = static_cast<int8_t>(fragment.codes[lane][k / 4] >> (k % 4 * 8));
        values.at[lane] = static_cast<float>(code) * fragment.scales.at[lane];
      }
      matrix[(chunk * kChunk + k) * quarters + column] = values;
    }
  }
};

}  // namespace jitney::cuda
