// The quantized layers on devices other than the CPU. A linear layer with few rows has a CUDA
// kernel. Otherwise the weights and the quantized activations are dequantized, and multiplied by
// the device's float kernels. The caller checks the arguments. Inputs are float32 and not empty.
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/kernels/quantized/kernel.h"

namespace jitney::quantized {

// All are contiguous. The bias may be undefined.
struct LayerTensors {
  at::Tensor tiles, scales, bias;
};

// `rows` is a contiguous matrix.
at::Tensor linear_on_device(const Layer& layer, const LayerTensors& tensors,
                            const at::Tensor& rows);

at::Tensor conv2d_on_device(const Layer& layer, const LayerTensors& tensors,
                            const Conv2d::Problem& problem, const at::Tensor& input);

}  // namespace jitney::quantized
