// A layer's residual add and activation as ATen operations, for calls that a kernel cannot fuse.
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/kernels/elementwise/activation.h"

namespace jitney {

// How the model adds a residual r to a layer's result y. The forms can differ in the strides and
// the dtype of their result.
enum class ResidualForm : uint8_t { y_plus_r, r_plus_y, y_in_place };

at::Tensor add_residual(const at::Tensor& y, const at::Tensor& residual, ResidualForm form);

// `low` and `high` are as in ActivationFunction, but keep their precision for a float64 tensor.
at::Tensor activate_in_place(at::Tensor y, Activation kind, double low, double high);

inline at::Tensor activate_in_place(at::Tensor y, ActivationFunction function) {
  return activate_in_place(std::move(y), function.kind, function.low, function.high);
}

}  // namespace jitney
