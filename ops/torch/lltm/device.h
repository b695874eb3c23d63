// The LLTM where the CPU kernels do not serve. Tensors are checked, have elements, and are float32
// or float64. Results are dense, and are as lltm/kernel.h describes; an optional one that is not
// wanted has no elements.
#pragma once

#include <ATen/core/Tensor.h>

namespace jitney::recurrent {

struct Operands {
  at::Tensor input, weight, h;
};

void forward_on_device(const Operands& given, const at::Tensor& bias, const at::Tensor& c,
                       const at::Tensor& hs, const at::Tensor& saved);

struct Gradients {
  at::Tensor hs, h, c, input, weight, bias;  // `hs` may be undefined.
};

void backward_on_device(const Operands& given, const at::Tensor& hs, const at::Tensor& saved,
                        const Gradients& of);

}  // namespace jitney::recurrent
