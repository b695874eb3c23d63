// Helpers for the operators' autograd and autocast wrappers.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

namespace jitney {

// Whether a call must go through its autograd function, which is slow relative to a small kernel. A
// forward-mode tangent counts too, so that autograd raises an error rather than dropping it.
template <class... Tensors>
bool needs_autograd(const Tensors&... tensors) {
  return (at::GradMode::is_enabled() && (tensors.requires_grad() || ...)) ||
         (tensors._fw_grad(/*level=*/0).defined() || ...);
}

// Converts float16 and bfloat16 to float32, and leaves other dtypes as they are.
inline at::Tensor widen_to_float32(const at::Tensor& tensor) {
  return c10::isReducedFloatingType(tensor.scalar_type()) ? tensor.to(at::kFloat) : tensor;
}

}  // namespace jitney
