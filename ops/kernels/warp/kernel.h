// The CPU kernels of warp_perspective. Pixel centres lie on integers, and x is the column.
#pragma once

#include <cstdint>
#include <string_view>

#include "ops/kernels/cuda/element.h"
#include "ops/kernels/isa/executor.h"
#include "ops/kernels/isa/isa.h"

namespace jitney::warp {

enum class PixelType : uint8_t { uint8, uint16, float16, bfloat16, float32, float64 };
enum class Mode : uint8_t { nearest, bilinear, bicubic };
enum class Border : uint8_t { constant, replicate, reflect, reflect_101, wrap };

// As saved models spell them, in the order of the enums.
constexpr std::string_view kModeNames[] = {"nearest", "bilinear", "bicubic"};
constexpr std::string_view kBorderNames[] = {"constant", "replicate", "reflect", "reflect_101",
                                             "wrap"};

// The largest height or width. Coordinates, and twice this size for the reflecting borders, must
// fit in 32 bits.
constexpr int64_t kMaxSide = int64_t{1} << 28;

// The parameter a of Keys' cubic convolution, as in OpenCV and grid_sample.
constexpr double kCubicA = -0.75;

// Reduces a very large coordinate to one that fits in 32 bits and that the border mode maps to the
// same pixel. Static, so that each instruction set has its own copy.
static inline JITNEY_HOST_DEVICE double reduce_coordinate(double at, int64_t side, Border border) {
  constexpr double kFar = 2.0 * kMaxSide;
  if (at > -kFar && at < kFar) return at;
  if (border == Border::constant || border == Border::replicate) {
    return at < 0 ? -kFar : kFar;
  }
  // Subtracts an even number of pixels, so that ties still round to the same pixel.
  const int64_t period = border == Border::reflect_101 ? 2 * side - 2 : 2 * side;
  return fmod(at, static_cast<double>(period < 2 ? 2 : period));
}

// A row-major 3x3 matrix.
struct Matrix {
  double m[9];
};

// A batch of images. Strides count elements and are not negative.
template <class Data>
struct BasicImages {
  Data* data = nullptr;
  int64_t height = 0, width = 0;
  int64_t stride_n = 0, stride_c = 0, stride_y = 0, stride_x = 0;
};
using Images = BasicImages<void>;
using ConstImages = BasicImages<const void>;

struct Problem {
  PixelType type;
  Mode mode;
  Border border;
  double fill;  // Rounded and saturated to `type`.
  int64_t batch, channels;
  ConstImages source;  // At least one pixel.
  // The homographies from destination to source, one per image. Any values are safe: a pixel whose
  // source coordinates are not finite gets `fill`.
  const Matrix* maps;
};

struct Forward {
  template <cpu::Isa>
  static void run(const Problem& problem, const Images& result, const cpu::Executor& executor);
};

struct Gradients {
  ConstImages grad_result;
  Images grad_source;  // Optional, without gaps within each image. Overwritten.
  Matrix* grad_maps;   // Optional, one per image. Overwritten.
};

// For float32 and float64. The result does not depend on how threads are scheduled.
struct Backward {
  template <cpu::Isa>
  static void run(const Problem& problem, const Gradients& gradients,
                  const cpu::Executor& executor);
};

}  // namespace jitney::warp
