// What the operators' gradients share.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

namespace jitney {

// Whether a call must go through its autograd function, which is slow beside a small kernel.
// A forward-mode tangent counts, so that it is refused there rather than dropped.
template <class... Tensors>
bool needs_autograd(const Tensors&... tensors) {
  return (at::GradMode::is_enabled() && (tensors.requires_grad() || ...)) ||
         (tensors._fw_grad(/*level=*/0).defined() || ...);
}

}  // namespace jitney
