// The LLTM on devices other than the CPU. The caller checks the tensors, which are float32 or
// float64 and not empty. Results are contiguous, with the shapes given in kernels/recurrent/lltm.h.
// Pass an empty tensor for an optional result that is not needed.
#pragma once

#include <ATen/core/Tensor.h>

namespace jitney::recurrent {

struct Operands {
  at::Tensor input, weight, h;
};

void forward_on_device(const Operands& operands, const at::Tensor& bias, const at::Tensor& c,
                       const at::Tensor& hs, const at::Tensor& saved);

struct Gradients {
  at::Tensor hs, h, c, input, weight, bias;  // `hs` may be undefined.
};

void backward_on_device(const Operands& operands, const at::Tensor& hs, const at::Tensor& saved,
                        const Gradients& grads);

}  // namespace jitney::recurrent
