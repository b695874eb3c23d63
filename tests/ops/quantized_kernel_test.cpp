// The weights are read here one at a time, as docs/quantization.md describes the format.
#include <algorithm>
#include <cmath>

#include "ops/kernels/isa/sizes.h"
#include "ops/kernels/quantized/kernel.h"
#include "tests/ops/kernel_test.h"

namespace jitney::quantized {
namespace {

// Quantizes and dequantizes `x`, in a group whose largest magnitude is `largest`.
double fake_quantize(float x, float largest) {
  return largest == 0 ? 0
                      : std::nearbyint(x * (127 / largest)) * static_cast<double>(largest / 127);
}

constexpr ActivationFunction kActivations[] = {{},
                                               {Activation::clamp},
                                               {Activation::clamp, 0, 6},
                                               {Activation::gelu},
                                               {Activation::gelu_tanh},
                                               {Activation::silu}};

double activated(double x, ActivationFunction function) {
  switch (function.kind) {
    case Activation::clamp:
      return std::clamp<double>(x, function.low, function.high);
    case Activation::gelu:
      return x * (1 + std::erf(x / std::sqrt(2))) / 2;
    case Activation::gelu_tanh:
      return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
    case Activation::silu:
      return x / (1 + std::exp(-x));
    default:
      return x;
  }
}

struct Weights {
  Layer layer;
  bool depthwise;
  int64_t groups;
  std::vector<uint8_t> tiles;
  std::vector<float> scales, bias;

  [[nodiscard]] int64_t blocks() const { return ceil_div(layer.outputs, 16); }
  [[nodiscard]] int64_t scale_groups() const {
    return ceil_div(layer.k_size, layer.group_size.value_or(layer.k_size));
  }

  [[nodiscard]] int code_at(int64_t position) const {
    const int64_t quad = position % 512 / 64;
    int stored = 0;
    int below = 0;
    for (const int width : {8, 4, 2, 1}) {
      if ((layer.bits & width) == 0) continue;
      const int64_t line = position / 512 * layer.bits + below + quad * width / 8;
      stored |= (tiles[line * 64 + position % 64] >> (quad * width % 8) & ((1 << width) - 1))
                << below;
      below += width;
    }
    return stored - (1 << (layer.bits - 1));
  }

  [[nodiscard]] double at(int64_t channel, int64_t k) const {
    if (depthwise) return static_cast<double>(scales[channel]) * code_at(k * groups + channel);
    const int64_t block = channel / layer.outputs * blocks() + channel % layer.outputs / 16;
    const int64_t lane = channel % layer.outputs % 16;
    const int64_t tile = block * ceil_div(layer.k_size, 32) + k / 32;
    const double scale =
        scales[(block * scale_groups() + k / layer.group_size.value_or(layer.k_size)) * 16 + lane];
    return scale * code_at(tile * 512 + k % 32 / 4 * 64 + lane * 4 + k % 4);
  }
};

class Quantized : public test::KernelTest {
 protected:
  Weights random_weights(int64_t outputs, int64_t k_size, int64_t groups, bool depthwise) {
    using Size = std::optional<int64_t>;
    Weights w{{nullptr, nullptr, nullptr, static_cast<int>(between(2, 8)), outputs, k_size,
               one_of<Size>({{}, 32, 64, 96}), one_of<Size>({{}, 32, 128}),
               kActivations[one_of<int64_t>({0, between(0, 5)})]},
              depthwise,
              groups,
              {},
              {},
              {}};
    if (w.depthwise) w.layer.group_size.reset();
    const int64_t blocks = w.depthwise ? ceil_div(groups, 16) : groups * w.blocks();
    const int64_t tiles =
        w.depthwise ? ceil_div(groups * k_size, 512) : blocks * ceil_div(k_size, 32);
    w.tiles = values<uint8_t>(tiles * w.layer.bits * 64, 0, 256);
    w.scales = values<float>(blocks * w.scale_groups() * 16, 0, std::ldexp(0.5, -w.layer.bits));
    w.bias = values<float>(between(0, 1) * groups * outputs, -1, 1);
    w.layer.tiles = w.tiles.data();
    w.layer.scales = w.scales.data();
    w.layer.bias = w.bias.empty() ? nullptr : w.bias.data();
    return w;
  }

  // `value(k)` is the fake-quantized input.
  template <class F>
  static void expect_product(const Weights& w, int64_t channel, const F& value, float actual,
                             double residual = 0) {
    double sum = residual + (w.bias.empty() ? 0 : w.bias[channel]);
    double size = 1;
    for (int64_t k = 0; k < w.layer.k_size; ++k) {
      sum += w.at(channel, k) * value(k);
      size += std::abs(w.at(channel, k) * value(k));
    }
    ASSERT_NEAR(actual, activated(sum, w.layer.activation), 1e-6 * size)
        << w.layer.bits << " bits, K " << w.layer.k_size << ", channel " << channel;
  }

  void check_convolution(const Weights& w, const Conv2d::Problem& p);
};
JITNEY_FOR_EACH_ISA(Quantized);

TEST_P(Quantized, LinearMatchesDequantizedProduct) {
  for (int i = 0; i < 150 && !HasFailure(); ++i) {
    const int64_t rows = i % 30 == 0 ? 200 : between(1, 9);
    const int64_t outputs = between(1, i % 30 == 0 ? 20 : 210);
    const int64_t k_size = between(1, 300);
    const Weights w = random_weights(outputs, k_size, 1, false);
    const std::vector<float> input = values<float>(rows * k_size, -2, 2);
    std::vector<float> output(rows * outputs);
    run<Linear>(w.layer, Linear::Problem{rows, input.data(), output.data()});
    const int64_t group = w.layer.activation_group.value_or(k_size);
    for (int64_t row = 0; row < rows; ++row) {
      const float* x = &input[row * k_size];
      std::vector<float> largest(ceil_div(k_size, group));
      for (int64_t k = 0; k < k_size; ++k) {
        largest[k / group] = std::max(largest[k / group], std::abs(x[k]));
      }
      for (int64_t j = 0; j < outputs && !HasFailure(); ++j) {
        expect_product(
            w, j, [&](int64_t k) { return fake_quantize(x[k], largest[k / group]); },
            output[row * outputs + j]);
      }
    }
  }
}

TEST_P(Quantized, SumsOfExtremeCodesAreExact) {
  for (int i = 0; i < 7 * 4 * 2; ++i) {
    const int bits = 2 + i % 7;
    const bool highest = i / 7 % 2 == 0;
    const float x = i / 14 % 2 == 0 ? 127 : -127;
    // The longer sum does not fit in 32 bits at 8 bits.
    const int64_t k_size = i < 28 ? 512 : 1 << 18;
    const std::vector<uint8_t> tiles(k_size / 32 * bits * 64, highest ? 0xFF : 0);
    const std::vector<float> scales(16, 1);
    const int64_t rows = 5;
    const std::vector<float> input(rows * k_size, x);
    std::vector<float> output(rows * 16);
    run<Linear>(Layer{tiles.data(), scales.data(), nullptr, bits, 16, k_size, {}, {}, {}},
                Linear::Problem{rows, input.data(), output.data()});
    const int code = highest ? (1 << (bits - 1)) - 1 : -(1 << (bits - 1));
    const float expected = static_cast<float>(k_size * code) * x;
    ASSERT_EQ(output, std::vector<float>(output.size(), expected)) << bits << " bits";
  }
}

void Quantized::check_convolution(const Weights& w, const Conv2d::Problem& p) {
  const int64_t inputs = p.channels / p.groups;
  const int64_t outputs = p.groups * w.layer.outputs;
  const int64_t pixels = p.height.size * p.width.size;
  const auto index = [&](int64_t n, int64_t c, int64_t pixel, int64_t channels, int64_t count) {
    return n * channels * count + (p.channels_last ? pixel * channels + c : c * count + pixel);
  };
  int64_t group = 0;  // Channels of a pixel that share a scale.
  for (int64_t size = 32; !w.depthwise && size <= w.layer.activation_group.value_or(0);
       size += 32) {
    if (inputs % size == 0) group = size;
  }
  const auto scale_of = [&](int64_t c, int64_t pixel) {
    return w.depthwise ? c : group == 0 ? 0 : (pixel * p.channels + c) / group;
  };
  for (int64_t n = 0; n < p.batch; ++n) {
    const auto x = [&](int64_t c, int64_t pixel) {
      return p.input[index(n, c, pixel, p.channels, pixels)];
    };
    std::vector<float> largest(p.channels * pixels);
    for (int64_t i = 0; i < p.channels * pixels; ++i) {
      float& shared = largest[scale_of(i / pixels, i % pixels)];
      shared = std::max(shared, std::abs(x(i / pixels, i % pixels)));
    }
    for (int64_t i = 0;
         i < outputs * p.height.output_size() * p.width.output_size() && !HasFailure(); ++i) {
      const int64_t channel = i % outputs;
      const int64_t at = i / outputs;
      const auto value = [&](int64_t k) {
        const auto along = [](const WindowAxis& axis, int64_t out, int64_t tap) {
          return out * axis.stride - axis.padding + tap * axis.dilation;
        };
        const int64_t row =
            along(p.height, at / p.width.output_size(), k / inputs / p.width.kernel);
        const int64_t column =
            along(p.width, at % p.width.output_size(), k / inputs % p.width.kernel);
        if (row < 0 || row >= p.height.size || column < 0 || column >= p.width.size) return 0.0;
        const int64_t c = channel / w.layer.outputs * inputs + k % inputs;
        const int64_t pixel = row * p.width.size + column;
        return fake_quantize(x(c, pixel), largest[scale_of(c, pixel)]);
      };
      const int64_t offset =
          index(n, channel, at, outputs, p.height.output_size() * p.width.output_size());
      expect_product(w, channel, value, p.output[offset],
                     p.residual == nullptr ? 0 : p.residual[offset]);
    }
  }
}

TEST_P(Quantized, ConvolutionMatchesDequantizedProduct) {
  const auto random_axis = [&](int64_t most) {
    WindowAxis axis{0, between(1, 3), between(1, 2), between(0, 2), between(1, 2)};
    axis.size = axis.dilated_kernel() + between(0, most);
    return axis;
  };
  for (int i = 0; i < 100 && !HasFailure(); ++i) {
    const bool depthwise = i % 4 == 0;
    const bool pointwise = i % 5 == 0;  // A weight group need not divide its channels.
    const int64_t groups = depthwise ? between(2, 70) : one_of<int64_t>({1, 1, 2});
    const int64_t inputs = depthwise ? 1 : one_of<int64_t>({1, 3, 20, 32, 96});
    const int64_t outputs = depthwise ? 1 : between(1, one_of<int64_t>({20, 20, 90}));
    Conv2d::Problem p{between(1, 2),      groups * inputs, groups,  random_axis(2), random_axis(18),
                      between(0, 1) == 1, depthwise,       nullptr, nullptr};
    if (pointwise) p.height = p.width = {5, 1, 1, 0, 1};
    const Weights w =
        random_weights(outputs, inputs * p.height.kernel * p.width.kernel, groups, depthwise);
    const auto input = values<float>(p.batch * p.channels * p.height.size * p.width.size, -2, 2);
    std::vector<float> output(p.batch * groups * outputs * p.height.output_size() *
                              p.width.output_size());
    p.input = input.data();
    p.output = output.data();
    const auto residual = values<float>(std::ssize(output), -1, 1);
    if (p.channels_last && between(0, 1) == 1) p.residual = residual.data();
    run<Conv2d>(w.layer, p);
    SCOPED_TRACE(i);
    check_convolution(w, p);
  }
}

}  // namespace
}  // namespace jitney::quantized
