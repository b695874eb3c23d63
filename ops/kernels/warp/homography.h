// Converts the user's matrix to the destination-to-source map that the kernels take, and converts
// the map's gradient to the matrix's gradient.
#pragma once

#include <cfloat>

#include "ops/kernels/cuda/element.h"
#include "ops/kernels/warp/kernel.h"

namespace jitney::warp {

class Homography {
 public:
  // `matrix` maps source to destination or, if `inverse`, destination to source.
  JITNEY_HOST_DEVICE Homography(const Matrix& matrix, bool inverse);

  // The map from destination to source, up to scale. If the matrix is not finite, or must be
  // inverted and is singular, the map is all zeros, which gives every pixel the fill value.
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

  // A homography is invariant to scale. Scaling by a power of two avoids overflow, and is exact.
  const double scale = std::ldexp(1.0, -std::ilogb(largest));
  Matrix a = matrix;
  for (double& value : a.m) value *= scale;
  if (inverse) {
    map_ = a;
    gradient_scale_ = scale;
    return;
  }

  // The adjugate is the inverse up to scale. It needs no division, so whole-pixel shifts stay
  // exact.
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
      if (!inverse_) {  // For the inverse A, a gradient G becomes -A' G A'.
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
