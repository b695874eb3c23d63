// Turns the user's matrix into the map that the kernels take, and the map's gradient back.
#pragma once

#include "warp/kernel.h"

namespace jitney::warp {

class Homography {
 public:
  // `matrix` maps source to destination or, if `inverse`, destination to source.
  Homography(const Matrix& matrix, bool inverse);

  // Destination to source, up to scale. All zeros, which sends every pixel to the fill value,
  // for a matrix that is not finite or that has to be inverted and cannot be.
  [[nodiscard]] const Matrix& map() const { return map_; }

  [[nodiscard]] Matrix matrix_gradient(const Matrix& map_gradient) const;

 private:
  Matrix map_{};
  double gradient_scale_ = 0;
  bool inverse_;
};

}  // namespace jitney::warp
