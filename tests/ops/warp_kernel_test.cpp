#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "ops/kernels/warp/kernel.h"
#include "tests/ops/kernel_test.h"

namespace jitney::warp {
namespace {

constexpr int kPixelBytes[] = {1, 2, 2, 2, 4, 8};

// Images of one type, in memory that ends with their last pixel.
struct TestImages {
  PixelType type;
  Images view;
  std::vector<uint8_t> bytes;

  // Layout 0 is planar, 1 interleaved, and 2 has gaps everywhere.
  TestImages(PixelType pixel, int64_t batch, int64_t channels, int64_t height, int64_t width,
             int64_t layout)
      : type(pixel), view{.height = height, .width = width} {
    view.stride_x = layout == 1 ? channels : layout + 1;
    view.stride_y = width * view.stride_x + (layout == 2 ? 5 : 0);
    view.stride_c = layout == 1 ? 1 : height * view.stride_y;
    view.stride_n = height * view.stride_y * (layout == 1 ? 1 : channels);
    bytes.resize(offset(batch - 1, channels - 1, height - 1, width - 1) + size());
    view.data = bytes.data();
  }

  [[nodiscard]] int64_t size() const { return kPixelBytes[static_cast<int>(type)]; }
  [[nodiscard]] int64_t offset(int64_t n, int64_t c, int64_t y, int64_t x) const {
    return size() * (n * view.stride_n + c * view.stride_c + y * view.stride_y + x * view.stride_x);
  }
  [[nodiscard]] ConstImages const_view() const {
    return {view.data,     view.height,   view.width,   view.stride_n,
            view.stride_c, view.stride_y, view.stride_x};
  }

  [[nodiscard]] double get(int64_t at) const {
    uint64_t bits = 0;
    std::memcpy(&bits, &bytes[at], size());
    if (type == PixelType::float64) return std::bit_cast<double>(bits);
    if (type == PixelType::float32) return std::bit_cast<float>(static_cast<uint32_t>(bits));
    if (type == PixelType::bfloat16) return std::bit_cast<float>(static_cast<uint32_t>(bits << 16));
    if (type != PixelType::float16) return static_cast<double>(bits);
    const int exponent = static_cast<int>(bits >> 10 & 31);
    const auto digits = static_cast<double>((bits & 1023) + (exponent > 0 ? 1024 : 0));
    return std::ldexp(bits >> 15 != 0 ? -digits : digits, std::max(exponent, 1) - 25);
  }

  // `value` is from 1 to 255, which every pixel type holds exactly.
  void set(int64_t at, uint32_t value) {
    const uint32_t single = std::bit_cast<uint32_t>(static_cast<float>(value));
    const uint64_t all[] = {value,        value,  (single >> 13) - ((127 - 15) << 10),
                            single >> 16, single, std::bit_cast<uint64_t>(1.0 * value)};
    std::memcpy(&bytes[at], &all[static_cast<int>(type)], size());
  }
};

// Applies the border mode. Returns -1 for the fill value.
int64_t reference_index(int64_t at, int64_t side, Border border) {
  while (at < 0 || at >= side) {
    if (border == Border::constant) return -1;
    if (border == Border::replicate || side == 1) return at < 0 ? 0 : side - 1;
    const int64_t edge = border == Border::reflect ? 1 : 0;
    if (border == Border::wrap) {
      at += at < 0 ? side : -side;
    } else {
      at = at < 0 ? -at - edge : 2 * side - 2 + edge - at;
    }
  }
  return at;
}

double reference_weight(Mode mode, double distance) {
  const double d = std::abs(distance);
  if (mode == Mode::nearest) return d < 0.5 ? 1 : 0;
  if (mode == Mode::bilinear) return std::max(0.0, 1 - d);
  if (d < 1) return 1.25 * d * d * d - 2.25 * d * d + 1;
  return d < 2 ? -0.75 * (d * d * d - 5 * d * d + 8 * d - 4) : 0;
}

class Warp : public test::KernelTest {
 protected:
  struct Case {
    Problem problem;
    std::vector<Matrix> maps;
    TestImages source, result;

    template <class F>
    void for_each_pixel(const TestImages& images, const F& visit) const {
      for (int64_t n = 0; n < problem.batch; ++n) {
        for (int64_t c = 0; c < problem.channels; ++c) {
          for (int64_t i = 0; i < images.view.height * images.view.width; ++i) {
            visit(n, c, i / images.view.width, i % images.view.width);
          }
        }
      }
    }

    // Returns NaN if nearest mode is too close to a tie for the answer to be certain.
    [[nodiscard]] double reference(const Matrix& map, int64_t n, int64_t c, int64_t y,
                                   int64_t x) const {
      const auto row = [&](int64_t r) {
        return map.m[3 * r] * static_cast<double>(x) + map.m[3 * r + 1] * static_cast<double>(y) +
               map.m[3 * r + 2];
      };
      const double u = row(0) / row(2);
      const double v = row(1) / row(2);
      const auto tied = [](double at) { return std::abs(at - std::floor(at) - 0.5) < 1e-3; };
      if (problem.mode == Mode::nearest && (tied(u) || tied(v))) return NAN;
      double sum = 0;
      for (int tap = 0; tap < 16; ++tap) {
        const int64_t sy = std::lround(std::floor(v)) - 1 + tap / 4;
        const int64_t sx = std::lround(std::floor(u)) - 1 + tap % 4;
        const double weight = reference_weight(problem.mode, u - static_cast<double>(sx)) *
                              reference_weight(problem.mode, v - static_cast<double>(sy));
        if (weight == 0) continue;
        const int64_t iy = reference_index(sy, source.view.height, problem.border);
        const int64_t ix = reference_index(sx, source.view.width, problem.border);
        sum += weight * (ix < 0 || iy < 0 ? problem.fill : source.get(source.offset(n, c, iy, ix)));
      }
      return sum;
    }
  };

  Case random_case(PixelType type, int64_t widest) {
    const int64_t batch = between(1, 2);
    const auto channels = one_of<int64_t>({1, 2, 3, 3, 4});
    const int64_t layout = between(0, 2);
    const auto side = [&](int64_t most) { return between(1, one_of<int64_t>({4, most, most})); };
    Case test{{type,
               static_cast<Mode>(between(0, 2)),
               static_cast<Border>(between(0, 4)),
               7,
               batch,
               channels,
               {},
               nullptr},
              {},
              TestImages(type, batch, channels, side(40), side(widest), layout),
              TestImages(type, batch, channels, side(12), side(widest), layout % 2)};
    test.for_each_pixel(test.source, [&](auto... at) {
      test.source.set(test.source.offset(at...), static_cast<uint32_t>(between(1, 255)));
    });
    for (int64_t n = 0; n < batch; ++n) {
      const double spread = one_of({0.02, 0.02, 1.0});
      const auto jitter = [&] { return uniform(-spread, spread); };
      test.maps.push_back({{1 + jitter(), jitter(), uniform(-4, 4), jitter(), 1 + jitter(),
                            uniform(-2, 8), jitter() / 1000, jitter() / 100, 1}});
    }
    test.problem.source = test.source.const_view();
    test.problem.maps = test.maps.data();
    return test;
  }
};
JITNEY_FOR_EACH_ISA(Warp);

TEST_P(Warp, MatchesTheDefinition) {
  // Half an ulp of each type near 256, plus the effect of a coordinate's rounding at full contrast.
  constexpr double kTolerance[] = {0.58, 0.53, 0.16, 1.03, 0.03, 1e-9};
  for (int i = 0; i < 300 && !HasFailure(); ++i) {
    const Case test = random_case(static_cast<PixelType>(i % 6), i % 5 == 0 ? 300 : 70);
    run<Forward>(test.problem, test.result.view);
    test.for_each_pixel(test.result, [&](int64_t n, int64_t c, int64_t y, int64_t x) {
      double expected = test.reference(test.maps[n], n, c, y, x);
      if (std::isnan(expected) || HasFailure()) return;
      if (i % 6 < 2) expected = std::clamp(expected, 0.0, i % 6 == 0 ? 255.0 : 65535.0);
      EXPECT_NEAR(test.result.get(test.result.offset(n, c, y, x)), expected, kTolerance[i % 6])
          << "case " << i << " at " << n << ", " << c << ", " << y << ", " << x;
    });
  }
}

// The warp is linear in the image, so <g, warp(image)> = <gradient, image> where fill is 0.
// The map's gradient is compared with central differences of the definition.
TEST_P(Warp, GradientsMatchTheDefinition) {
  for (int i = 0; i < 80 && !HasFailure(); ++i) {
    const PixelType type = i % 2 == 0 ? PixelType::float32 : PixelType::float64;
    Case test = random_case(type, 50);
    test.problem.fill = 0;
    if (test.problem.mode == Mode::nearest) test.problem.mode = Mode::bicubic;
    const Problem& p = test.problem;
    TestImages& incoming = test.result;
    const TestImages grad_source(type, p.batch, p.channels, p.source.height, p.source.width,
                                 incoming.view.stride_x == 1 ? 0 : 1);
    test.for_each_pixel(incoming, [&](auto... at) {
      incoming.set(incoming.offset(at...), static_cast<uint32_t>(between(1, 4)));
    });
    std::vector<Matrix> grad_maps(p.batch);
    run<Backward>(p, Gradients{incoming.const_view(), grad_source.view, grad_maps.data()});

    const auto k = between(0, 8);
    double forward = 0;
    double derivative = 0;
    double gradient_scale = 1;
    test.for_each_pixel(incoming, [&](int64_t n, auto... at) {
      const double g = incoming.get(incoming.offset(n, at...));
      forward += g * test.reference(test.maps[n], n, at...);
      if (n != p.batch - 1) return;
      Matrix above = test.maps[n];
      Matrix below = above;
      above.m[k] += 1e-9;
      below.m[k] -= 1e-9;
      const double change = test.reference(above, n, at...) - test.reference(below, n, at...);
      derivative += g * change / 2e-9;
      gradient_scale += std::abs(g * change / 2e-9) + 1;
    });
    double backward = 0;
    test.for_each_pixel(test.source, [&](auto... at) {
      backward +=
          grad_source.get(grad_source.offset(at...)) * test.source.get(test.source.offset(at...));
    });
    EXPECT_NEAR(backward, forward, 1e-5 * std::abs(forward) + 1e-2) << "case " << i;
    EXPECT_NEAR(grad_maps.back().m[k], derivative, 1e-3 * gradient_scale) << "case " << i;
  }
}

// Under AddressSanitizer, this shows that no map reaches outside the image.
TEST_P(Warp, AnyMapTakesPixelsOfTheImageOrFill) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  for (int i = 0; i < 1500 && !HasFailure(); ++i) {
    Case test = random_case(static_cast<PixelType>(i % 6), 40);
    for (Matrix& map : test.maps) {
      for (int64_t changes = between(1, 5); changes > 0; --changes) {
        map.m[between(0, 8)] =
            one_of({-1.0, 1.0}) *
            one_of<double>({0, 0, 1, 0.125, 31, 1e-300, 1e-9, 0x1p24, 0x1p29, 0x1p31, 0x1p32,
                            0x1p63, 1e38, 1e308, kInfinity, NAN});
      }
    }
    const Problem& p = test.problem;
    run<Forward>(p, test.result.view);
    const double overshoot = p.mode == Mode::bicubic ? 130 : 0.001;
    test.for_each_pixel(test.result, [&](auto... at) {
      const double value = test.result.get(test.result.offset(at...));
      if (value >= 1 - overshoot && value <= 255 + overshoot) return;
      if (!HasFailure()) ADD_FAILURE() << "case " << i << " gave " << value;
    });
    if (p.type < PixelType::float32) continue;
    const TestImages grad_source(p.type, p.batch, p.channels, p.source.height, p.source.width,
                                 i / 6 % 2);
    std::vector<Matrix> grad_maps(p.batch);
    run<Backward>(p, Gradients{test.result.const_view(), grad_source.view, grad_maps.data()});
    test.for_each_pixel(grad_source, [&](auto... at) {
      ASSERT_TRUE(std::isfinite(grad_source.get(grad_source.offset(at...)))) << "case " << i;
    });
  }
}

}  // namespace
}  // namespace jitney::warp
