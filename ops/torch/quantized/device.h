// The quantized layers where the CPU kernels do not serve. With few rows, a linear layer has a CUDA
// kernel. Otherwise the weights are unpacked, and the device's own float product takes the rounded
// activations. Arguments are checked, and inputs are float32 and have elements.
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/kernels/quantized/kernel.h"

namespace jitney::quantized {

// Dense. The bias may be undefined.
struct Tensors {
  at::Tensor tiles, scales, bias;
};

// In place.
at::Tensor activated(Activation activation, at::Tensor y);

// `rows` is dense, and has two dimensions.
at::Tensor linear_on_device(const Layer& layer, const Tensors& tensors, const at::Tensor& rows);

at::Tensor conv2d_on_device(const Layer& layer, const Tensors& tensors,
                            const Conv2d::Problem& problem, const at::Tensor& input);

}  // namespace jitney::quantized
