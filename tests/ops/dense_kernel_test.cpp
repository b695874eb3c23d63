#include <cmath>

#include "ops/kernels/dense/kernel.h"
#include "ops/kernels/isa/sizes.h"
#include "tests/ops/kernel_test.h"

namespace jitney::dense {
namespace {

class Dense : public test::KernelTest {
 protected:
  // From [outputs, K].
  static std::vector<float> pack(const std::vector<float>& weight, int64_t outputs,
                                 int64_t width = panel_width(GetParam())) {
    const int64_t k_size = std::ssize(weight) / outputs;
    std::vector<float> packed(round_up(outputs, width) * k_size);
    for (int64_t i = 0; i < std::ssize(weight); ++i) {
      const int64_t output = i / k_size;
      packed[(output / width * k_size + i % k_size) * width + output % width] = weight[i];
    }
    return packed;
  }

  // From [outputs, 3, 3, channels].
  static std::vector<float> transform(const std::vector<float>& weight, int64_t outputs) {
    const int64_t channels = std::ssize(weight) / outputs / 9;
    const auto factor = [](int64_t point, int64_t power) {
      const double points[] = {0, kNear, -kNear, kFar, -kFar};
      if (point == 5) return power == 2 ? 1.0 : 0.0;
      double value = std::pow(points[point], power);
      for (const double other : points) value /= other == points[point] ? 1 : points[point] - other;
      return value;
    };
    std::vector<float> all;
    for (int64_t point = 0; point < kPoints * kPoints; ++point) {
      std::vector<float> matrix(outputs * channels);
      for (int64_t tap = 0; tap < 9; ++tap) {
        const auto scale =
            static_cast<float>(factor(point / 6, tap / 3) * factor(point % 6, tap % 3));
        for (int64_t i = 0; i < outputs * channels; ++i) {
          matrix[i] += scale * weight[(i / channels * 9 + tap) * channels + i % channels];
        }
      }
      const std::vector<float> packed = pack(matrix, outputs);
      all.insert(all.end(), packed.begin(), packed.end());
    }
    return all;
  }

  WindowAxis any_axis() {
    WindowAxis axis{0, between(1, 4), between(1, 2), between(0, 2), between(1, 2)};
    axis.size = between(1, 9) + axis.dilation * (axis.kernel - 1);
    return axis;
  }

  // Calls visit(tap, pixel) for the pixels of one window that lie in the input.
  template <class F>
  static void for_taps(const Windows& w, int64_t window, const F& visit) {
    const int64_t line = window / w.width.output_size();
    for (int64_t tap = 0; tap < w.height.kernel * w.width.kernel; ++tap) {
      const auto place = [](const WindowAxis& a, int64_t step, int64_t i) {
        return step * a.stride - a.padding + i * a.dilation;
      };
      const int64_t y = place(w.height, line % w.height.output_size(), tap / w.width.kernel);
      const int64_t x = place(w.width, window % w.width.output_size(), tap % w.width.kernel);
      if (y < 0 || y >= w.height.size || x < 0 || x >= w.width.size) continue;
      const int64_t image = line / w.height.output_size();
      visit(tap, w.input + ((image * w.height.size + y) * w.width.size + x) * w.channels);
    }
  }

  void check_convolution(Windows w, bool winograd) {
    const int64_t outputs = between(1, 70);
    const int64_t k_size = w.height.kernel * w.width.kernel * w.channels;
    const int64_t count = w.batch * w.height.output_size() * w.width.output_size() * outputs;
    const auto input = values<float>(w.batch * w.height.size * w.width.size * w.channels, -1, 1);
    const auto weight = values<float>(outputs * k_size, -1, 1);
    const auto bias = values<float>(outputs, -1, 1);
    const auto residual = values<float>(count, -1, 1);
    // The direct weights are zeros for Winograd, so the test fails unless Winograd's algorithm
    // runs.
    const auto packed = pack(winograd ? std::vector<float>(weight.size()) : weight, outputs);
    const auto transformed = winograd ? transform(weight, outputs) : std::vector<float>();
    std::vector<float> output(count);
    w.input = input.data();
    run<Multiply>(
        Convolution{w, packed.data(), winograd ? transformed.data() : nullptr},
        FloatEpilogue{
            outputs, bias.data(), residual.data(), {Activation::clamp, -2, 3}, output.data()});
    for (int64_t i = 0; i < count; ++i) {
      double sum = bias[i % outputs] + residual[i];
      for_taps(w, i / outputs, [&](int64_t tap, const float* pixel) {
        for (int64_t c = 0; c < w.channels; ++c) {
          sum += double{pixel[c]} * weight[i % outputs * k_size + tap * w.channels + c];
        }
      });
      ASSERT_NEAR(output[i], std::clamp(sum, -2.0, 3.0), 1e-4) << i;
    }
  }
};

TEST_P(Dense, LinearMatchesPlainSumsAtEverySize) {
  for (int64_t rows = 1; rows <= 210; rows += rows < 20 ? 1 : 19) {
    const int64_t k_size = between(1, 300);
    const int64_t outputs = between(1, 140);
    const auto input = values<float>(rows * k_size, -1, 1);
    const auto weight = values<float>(outputs * k_size, -1, 1);
    const auto bias = values<float>(outputs, -1, 1);
    const auto packed = pack(weight, outputs);
    std::vector<float> output(rows * outputs);
    run<Multiply>(Linear{rows, k_size, input.data(), packed.data()},
                  FloatEpilogue{outputs, bias.data(), nullptr, {}, output.data()});
    for (int64_t i = 0; i < rows * outputs; ++i) {
      double sum = bias[i % outputs];
      for (int64_t k = 0; k < k_size; ++k) {
        sum += double{input[i / outputs * k_size + k]} * weight[i % outputs * k_size + k];
      }
      ASSERT_NEAR(output[i], sum, 5e-5) << rows << " x " << k_size << " x " << outputs;
    }
  }
}

TEST_P(Dense, ConvolutionMatchesTheDefinition) {
  for (int i = 0; i < 30; ++i) {
    check_convolution({between(1, 3), between(1, 20), any_axis(), any_axis(), nullptr}, false);
  }
}

TEST_P(Dense, GroupedConvolutionMatchesTheDefinition) {
  for (int i = 0; i < 60; ++i) {
    const bool depthwise = i % 2 == 0;
    const int64_t groups = between(2, depthwise ? 70 : 5);
    const int64_t channels = depthwise ? 1 : between(1, 9);
    const int64_t width = depthwise ? 1 : between(2, 40);
    const int64_t outputs = groups * width;
    Windows w{between(1, 3), groups * channels, any_axis(), any_axis(), nullptr};
    w.width.size += i % 3 == 0 ? between(0, 60) : 0;
    const int64_t k_size = w.height.kernel * w.width.kernel * channels;
    const auto input = values<float>(w.batch * w.height.size * w.width.size * w.channels, -1, 1);
    const auto weight = values<float>(outputs * k_size, -1, 1);
    const auto bias = values<float>(outputs, -1, 1);
    std::vector<float> packed;
    const int64_t part = depthwise ? outputs : width;
    for (auto at = weight.begin(); at != weight.end(); at += part * k_size) {
      const auto vectors = pack({at, at + part * k_size}, part, vector_width(GetParam()));
      packed.insert(packed.end(), vectors.begin(), vectors.end());
    }
    std::vector<float> output(w.batch * w.height.output_size() * w.width.output_size() * outputs);
    w.input = input.data();
    run<Multiply>(GroupedConvolution{w, groups, packed.data()},
                  FloatEpilogue{outputs, bias.data(), nullptr, {}, output.data()});
    for (int64_t j = 0; j < std::ssize(output); ++j) {
      const int64_t o = j % outputs;
      double sum = bias[o];
      for_taps(w, j / outputs, [&](int64_t tap, const float* pixel) {
        for (int64_t c = 0; c < channels; ++c) {
          sum += double{pixel[o / width * channels + c]} * weight[o * k_size + tap * channels + c];
        }
      });
      ASSERT_NEAR(output[j], sum, 2e-5) << groups << " groups of " << channels << " to " << width;
    }
  }
}

TEST_P(Dense, WinogradMatchesTheDefinition) {
  for (int i = 0; i < 6; ++i) {
    const auto axis = [&] { return WindowAxis{between(12, 19), 3, 1, between(0, 2), 1}; };
    check_convolution({between(1, 3), between(1, 20), axis(), axis(), nullptr}, true);
  }
}

TEST_P(Dense, MaxPoolMatchesTheDefinition) {
  for (int i = 0; i < 30; ++i) {
    const auto axis = [&] {
      return WindowAxis{between(3, 9), between(2, 3), between(1, 2), between(0, 1), 1};
    };
    Windows w{between(1, 3), between(1, 40), axis(), axis(), nullptr};
    auto input = values<float>(w.batch * w.height.size * w.width.size * w.channels, -2, 1);
    input[between(0, std::ssize(input) - 1)] = NAN;
    w.input = input.data();
    std::vector<float> output(w.batch * w.height.output_size() * w.width.output_size() *
                              w.channels);
    run<MaxPool>(w, output.data());
    for (int64_t j = 0; j < std::ssize(output); ++j) {
      float most = -INFINITY;
      for_taps(w, j / w.channels, [&](int64_t, const float* pixel) {
        const float value = pixel[j % w.channels];
        if (value > most || std::isnan(value)) most = value;
      });
      ASSERT_TRUE(std::isnan(most) ? std::isnan(output[j]) : output[j] == most) << j;
    }
  }
}

TEST_P(Dense, AttentionMatchesTheDefinition) {
  for (int i = 0; i < 12; ++i) {
    const int64_t queries = between(1, 110);
    const int64_t keys = between(1, 70);
    const int64_t head_size = between(1, 40);
    const bool causal = i % 3 == 0;
    const bool masked = i % 3 == 1;
    // Two heads of the query share the key, the value and the mask.
    const auto query = values<float>(2 * queries * head_size, -2, 2);
    const auto key = values<float>(keys * head_size, -2, 2);
    const auto value = values<float>(keys * head_size, -1, 1);
    const auto mask = values<float>(queries * keys, -100, 0);
    std::vector<float> output(query.size());
    bool finite = false;
    run<Attend>(Attention{.batch = 1,
                          .heads = 2,
                          .queries = queries,
                          .keys = keys,
                          .head_size = head_size,
                          .heads_per_key = 2,
                          .scale = 0.25F,
                          .causal = causal,
                          .query = {query.data(), 0, queries * head_size, head_size},
                          .key = {key.data(), 0, 0, head_size},
                          .value = {value.data(), 0, 0, head_size},
                          .mask = {masked ? mask.data() : nullptr, 0, 0, keys},
                          .output = {output.data(), 0, queries * head_size, head_size}},
                &finite);
    ASSERT_TRUE(finite);
    for (int64_t row = 0; row < 2 * queries; ++row) {
      std::vector<double> sums(head_size);
      double total = 0;
      for (int64_t k = 0; k < keys && !(causal && k > row % queries); ++k) {
        double score = masked ? mask[row % queries * keys + k] : 0;
        for (int64_t c = 0; c < head_size; ++c) {
          score += 0.25 * query[row * head_size + c] * key[k * head_size + c];
        }
        total += std::exp(score);
        for (int64_t c = 0; c < head_size; ++c)
          sums[c] += std::exp(score) * value[k * head_size + c];
      }
      for (int64_t c = 0; c < head_size; ++c) {
        ASSERT_NEAR(output[row * head_size + c], sums[c] / total, 1e-5) << row << ", " << c;
      }
    }
  }
}

JITNEY_FOR_EACH_ISA(Dense);

}  // namespace
}  // namespace jitney::dense
