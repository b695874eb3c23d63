// Depthwise convolution, with a vector across channels. Each channel of a sample has one scale.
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
        tiles_(ceil_div(layer.depth * problem.channels, kTileCodes)),
        weights_(tiles_ * kTileCodes + kLanes),
        offsets_(layer.depth),
        image_(problem, Sharing::channel, {}, executor) {
    // These weights are few beside the work done with them, so each call widens them.
    with_constant<2, 8>(layer.bits, [&](auto bits) { widen<bits()>(); });
    for (int64_t tap = 0; tap < layer.depth; ++tap) {
      offsets_.data()[tap] = p_.channels * image_.pixel(0, tap / p_.x.kernel * p_.y.dilation,
                                                        tap % p_.x.kernel * p_.x.dilation);
    }
  }

  void run(const cpu::Executor& executor) const {
    const int64_t line_size = p_.x.output * p_.channels;
    const int64_t lines = p_.batch * p_.y.output;
    executor.for_ranges(lines, lines * line_size >= 8192, [&](int64_t begin, int64_t end) {
      const Buffer<float> scratch(p_.channels_last ? 0 : line_size);
      for (int64_t line = begin; line < end; ++line) {
        const int64_t n = line / p_.y.output;
        const int64_t y = line % p_.y.output;
        float* out = p_.channels_last ? p_.output + line * line_size : scratch.data();
        convolve_line(n, y, out);
        dense::Result result =
            result_of(layer_, out, line_size,
                      p_.residual == nullptr ? nullptr : p_.residual + line * line_size);
        result.bias = nullptr;
        panels::finish(result, out, line_size, 0, 1, 0, line_size);
        if (p_.channels_last) continue;
        transpose(out, p_.channels, p_.x.output, p_.channels,
                  p_.output + n * p_.y.output * line_size + y * p_.x.output,
                  p_.y.output * p_.x.output);
      }
    });
  }

 private:
  // Each weight takes the low half of a word, so that a pair multiply gives one product.
  template <int Bits>
  void widen() const {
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

  void convolve_line(int64_t n, int64_t y, float* out) const {
    const int64_t channels = p_.channels;
    const int64_t step = p_.x.stride * channels;
    const int8_t* line = image_.codes(image_.pixel(n, y * p_.y.stride, 0));
    for (int64_t c = 0; c < channels; c += kLanes) {
      const int64_t count = channels - c;
      const F32 scale =
          load<F32>(layer_.scales + c, count) * load<F32>(image_.scales(n) + c, count);
      const F32 bias = layer_.bias == nullptr ? F32{} : load<F32>(layer_.bias + c, count);
      for (int64_t x = 0; x < p_.x.output; x += 4) {
        with_constant<1, 4>(min<int64_t>(4, p_.x.output - x), [&](auto pixels) JITNEY_LAMBDA {
          I32 sum[pixels()] = {};
          for (int64_t tap = 0; tap < layer_.depth; ++tap) {
            const I16 weights = load<I16>(weights_.data() + tap * channels + c);
            const int8_t* at = line + x * step + offsets_.data()[tap] + c;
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
  int64_t tiles_;
  Buffer<int32_t> weights_;
  Buffer<int64_t> offsets_;
  RoundedImage image_;
};

}  // namespace jitney::JITNEY_ISA
