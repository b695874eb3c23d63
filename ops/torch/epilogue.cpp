#include "ops/torch/epilogue.h"

#include <ATen/ops/gelu.h>
#include <ATen/ops/hardswish.h>
#include <ATen/ops/leaky_relu.h>
#include <ATen/ops/silu.h>

#include <cmath>

namespace jitney {

at::Tensor add_residual(const at::Tensor& y, const at::Tensor& residual, ResidualForm form) {
  if (form == ResidualForm::y_in_place) return y.add_(residual);
  return form == ResidualForm::y_plus_r ? y.add(residual) : residual.add(y);
}

at::Tensor activate_in_place(at::Tensor y, Activation kind, double low, double high) {
  switch (kind) {
    case Activation::clamp:
      return y.clamp_(low, std::isinf(high) ? std::nullopt : std::optional<at::Scalar>(high));
    case Activation::leaky_relu:
      return at::leaky_relu_(y, low);
    case Activation::gelu:
      return at::gelu_(y);
    case Activation::gelu_tanh:
      return at::gelu_(y, "tanh");
    case Activation::silu:
      return at::silu_(y);
    case Activation::hardswish:
      return at::hardswish_(y);
    case Activation::none:
      break;
  }
  return y;
}

}  // namespace jitney
