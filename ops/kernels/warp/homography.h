// Turns the user's matrix into the map that the kernels take, and the map's gradient back.
#pragma once

#include <cfloat>

#include "ops/kernels/cuda/element.h"
#include "ops/kernels/warp/kernel.h"

namespace jitney::warp {

class Homography {
 public:
  // `matrix` maps source to destination or, if `inverse`, destination to source.
  JITNEY_HOST_DEVICE Homography(const Matrix& matrix, bool inverse);

  // Destination to source, up to scale. All zeros, which sends every pixel to the fill value,
  // for a matrix that is not finite or that has to be inverted and cannot be.
  [[nodiscard]] JITNEY_HOST_DEVICE const Matrix& map() const { return map_; }

  [[nodiscard]] JITNEY_HOST_DEVICE Matrix matrix_gradient(const Matrix& map_gradient) const;

 private:
  static JITNEY_HOST_DEVICE double entry(const Matrix& a, int row, int column) {
    return a.m[row % 3 * 3 + column % 3];
  }

  Matrix map_{};
  double gradient_scale_ = 0;
  bool inverse_;
};

inline JITNEY_HOST_DEVICE Homography::Homography(const Matrix& matrix, bool inverse)
    : inverse_(inverse) {
  double largest = 0;
  for (const double value : matrix.m) {
    if (!std::isfinite(value)) return;
    largest = std::fmax(largest, std::abs(value));
  }
  if (largest < DBL_MIN) return;

  // A homography has no scale of its own. A power of two avoids overflow and rounds nothing.
  const double scale = std::ldexp(1.0, -std::ilogb(largest));
  Matrix a = matrix;
  for (double& value : a.m) value *= scale;
  if (inverse) {
    map_ = a;
    gradient_scale_ = scale;
    return;
  }

  // The adjugate stands in for the inverse: with no division, whole-pixel shifts stay exact.
  Matrix adjugate{};
  double determinant = 0;
  double magnitude = 0;
  for (int r = 0; r < 3; ++r) {
    for (int c = 0; c < 3; ++c) {
      const double first = entry(a, r + 1, c + 1) * entry(a, r + 2, c + 2);
      const double second = entry(a, r + 1, c + 2) * entry(a, r + 2, c + 1);
      adjugate.m[c * 3 + r] = first - second;
      if (r == 0) {
        determinant += a.m[c] * (first - second);
        magnitude += std::abs(a.m[c]) * (std::abs(first) + std::abs(second));
      }
    }
  }
  if (std::abs(determinant) <= 8 * DBL_EPSILON * magnitude) return;
  map_ = adjugate;
  gradient_scale_ = -scale / determinant;
}

inline JITNEY_HOST_DEVICE Matrix Homography::matrix_gradient(const Matrix& map_gradient) const {
  Matrix result{};
  if (gradient_scale_ == 0) return result;
  for (int r = 0; r < 3; ++r) {
    for (int c = 0; c < 3; ++c) {
      double value = entry(map_gradient, r, c);
      if (!inverse_) {  // Through an inversion A, a gradient G becomes -A' G A'.
        value = 0;
        for (int i = 0; i < 3; ++i) {
          for (int j = 0; j < 3; ++j) {
            value += entry(map_, i, r) * entry(map_gradient, i, j) * entry(map_, c, j);
          }
        }
      }
      result.m[r * 3 + c] = value * gradient_scale_;
    }
  }
  return result;
}

}  // namespace jitney::warp
