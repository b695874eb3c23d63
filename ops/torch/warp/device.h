// The warp on devices other than the CPU. The caller checks the arguments, and results are not
// empty. The Problem's `maps` is not set.
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/kernels/warp/kernel.h"

namespace jitney::warp {

template <class Data>
BasicImages<Data> as_images(const at::Tensor& image, Data* data) {
  return {.data = data,
          .height = image.size(-2),
          .width = image.size(-1),
          .stride_n = image.dim() == 4 ? image.stride(0) : 0,
          .stride_c = image.dim() >= 3 ? image.stride(-3) : 0,
          .stride_y = image.stride(-2),
          .stride_x = image.stride(-1)};
}

struct Arguments {
  Problem problem;
  const at::Tensor& image;
  const at::Tensor& matrix;
  bool inverse;
};

void forward_on_device(Arguments arguments, const at::Tensor& result);

// Pass an empty tensor for a gradient that is not needed. `grad_matrix` is float64.
void backward_on_device(Arguments arguments, const at::Tensor& grad_result,
                        const at::Tensor& grad_image, const at::Tensor& grad_matrix);

// The implementation in plain ATen operations. `maps` is [batch, 3, 3] and `pixels` is [height *
// width, 3], both float64.
at::Tensor forward_with_aten(const Arguments& arguments, const at::Tensor& maps,
                             const at::Tensor& pixels);
// Returns the image's gradient, and the gradient of each pixel's homogeneous source coordinates as
// [batch, pixels, 3].
std::pair<at::Tensor, at::Tensor> backward_with_aten(const Arguments& arguments,
                                                     const at::Tensor& maps,
                                                     const at::Tensor& pixels,
                                                     const at::Tensor& grad_result);

}  // namespace jitney::warp
