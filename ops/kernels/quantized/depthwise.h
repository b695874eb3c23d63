// Depthwise convolution, vectorized over channels. Each channel of each sample has its own
// activation scale.
#pragma once

#include "ops/kernels/quantized/image.h"
#include "ops/kernels/quantized/unpack.h"

namespace jitney::JITNEY_ISA {

class Depthwise {
  static constexpr int64_t kTileCodes = kBlock * kChunk;

 public:
  Depthwise(const quantized::Layer& layer, const quantized::Conv2d::Problem& problem,
            const cpu::Executor& executor)
      : layer_(layer),
        p_(problem),
        output_height_(problem.height.output_size()),
        output_width_(problem.width.output_size()),
        tiles_(ceil_div(layer.k_size * problem.channels, kTileCodes)),
        weights_(tiles_ * kTileCodes + kLanes),
        tap_offsets_(layer.k_size),
        image_(problem, ScaleGranularity::channel, {}, executor) {
    // Depthwise weights are few relative to the arithmetic, so each call unpacks them.
    with_constant<2, 8>(layer.bits, [&](auto bits) { widen_weights<bits()>(); });
    for (int64_t tap = 0; tap < layer.k_size; ++tap) {
      tap_offsets_.data()[tap] =
          p_.channels * image_.pixel(0, tap / p_.width.kernel * p_.height.dilation,
                                     tap % p_.width.kernel * p_.width.dilation);
    }
  }

  void run(const cpu::Executor& executor) const {
    const int64_t row_size = output_width_ * p_.channels;
    const int64_t rows = p_.batch * output_height_;
    executor.for_ranges(rows, rows * row_size >= 8192, [&](int64_t begin, int64_t end) {
      const Buffer<float> scratch(p_.channels_last ? 0 : row_size);
      for (int64_t row = begin; row < end; ++row) {
        const int64_t n = row / output_height_;
        const int64_t y = row % output_height_;
        float* out = p_.channels_last ? p_.output + row * row_size : scratch.data();
        convolve_row(n, y, out);
        FloatEpilogue epilogue = epilogue_of(
            layer_, out, row_size, p_.residual == nullptr ? nullptr : p_.residual + row * row_size);
        epilogue.bias = nullptr;  // convolve_row has added the bias.
        apply_epilogue(epilogue, out, row_size, 0, 1, 0, row_size);
        if (p_.channels_last) continue;
        transpose(out, p_.channels, output_width_, p_.channels,
                  p_.output + n * output_height_ * row_size + y * output_width_,
                  output_height_ * output_width_);
      }
    });
  }

 private:
  // Puts each weight in the low half of a 32-bit word and zero in the high half, so that
  // multiply_add_pairs gives a single product.
  template <int Bits>
  void widen_weights() const {
    int32_t* to = weights_.data();
    for (int64_t tile = 0; tile < tiles_; ++tile) {
      unrolled<kQuads>([&](auto quad) {
        for (int v = 0; v < kVectorsPerLine; ++v) {
          uint8_t codes[kVectorBytes];
          store(codes, unpack_quad<Bits, quad()>(
                           layer_.tiles + tile * Bits * quantized::kLineBytes + v * kVectorBytes));
          for (int i = 0; i < kVectorBytes; i += kLanes, to += kLanes) {
            store(to, (widen_bytes(codes + i) - (1 << (Bits - 1))) & 0xFFFF);
          }
        }
      });
    }
    store(to, I32{});
  }

  template <class Byte>
  static JITNEY_INLINE I32 widen_bytes(const Byte* from) {
#ifdef __AVX2__
    __m128i bytes{};
    std::memcpy(&bytes, from, kLanes);
    return bits_as<I32>(std::is_signed_v<Byte> ? JITNEY_MM(cvtepi8_epi32)(bytes)
                                               : JITNEY_MM(cvtepu8_epi32)(bytes));
#else
    return convert<int32_t>(load<Vec<Byte, kLanes> >(from));
#endif
  }

  void convolve_row(int64_t n, int64_t y, float* out) const {
    const int64_t channels = p_.channels;
    const int64_t step = p_.width.stride * channels;
    const int8_t* row = image_.codes(image_.pixel(n, y * p_.height.stride, 0));
    for (int64_t c = 0; c < channels; c += kLanes) {
      const int64_t count = channels - c;
      const F32 scale =
          load<F32>(layer_.scales + c, count) * load<F32>(image_.scales(n) + c, count);
      const F32 bias = layer_.bias == nullptr ? F32{} : load<F32>(layer_.bias + c, count);
      for (int64_t x = 0; x < output_width_; x += 4) {
        with_constant<1, 4>(min<int64_t>(4, output_width_ - x), [&](auto pixels) JITNEY_LAMBDA {
          I32 sum[pixels()] = {};
          for (int64_t tap = 0; tap < layer_.k_size; ++tap) {
            const I16 weights = load<I16>(weights_.data() + tap * channels + c);
            const int8_t* at = row + x * step + tap_offsets_.data()[tap] + c;
            unrolled<pixels()>([&](auto i) JITNEY_LAMBDA {
              sum[i] += multiply_add_pairs(bits_as<I16>(widen_bytes(at + i * step)), weights);
            });
          }
          unrolled<pixels()>([&](auto i) JITNEY_LAMBDA {
            store(out + (x + i) * channels + c, fma(convert<float>(sum[i]), scale, bias), count);
          });
        });
      }
    }
  }

  const quantized::Layer& layer_;
  const quantized::Conv2d::Problem& p_;
  int64_t output_height_, output_width_, tiles_;
  Buffer<int32_t> weights_;
  Buffer<int64_t> tap_offsets_;
  QuantizedImage image_;
};

}  // namespace jitney::JITNEY_ISA
