// The warp where the CPU kernels do not serve. Arguments are checked, and results have elements.
// A Problem comes without its maps.
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/kernels/warp/kernel.h"

namespace jitney::warp {

template <class Data>
BasicImages<Data> describe(const at::Tensor& image, Data* data) {
  return {.data = data,
          .height = image.size(-2),
          .width = image.size(-1),
          .stride_n = image.dim() == 4 ? image.stride(0) : 0,
          .stride_c = image.dim() >= 3 ? image.stride(-3) : 0,
          .stride_y = image.stride(-2),
          .stride_x = image.stride(-1)};
}

struct Call {
  Problem problem;
  const at::Tensor& image;
  const at::Tensor& matrix;
  bool inverse;
};

void forward_on_device(Call call, const at::Tensor& result);

// A gradient that has no elements is not wanted. That of the matrix is float64.
void backward_on_device(Call call, const at::Tensor& of_result, const at::Tensor& of_image,
                        const at::Tensor& of_matrix);

// With plain ATen operations. `maps` is [batch, 3, 3] and `pixels` [height * width, 3], both
// float64.
at::Tensor sample_with_aten(const Call& call, const at::Tensor& maps, const at::Tensor& pixels);
// Gives the gradients of the image, and of each pixel's three sums as [batch, pixels, 3].
std::pair<at::Tensor, at::Tensor> differentiate_with_aten(const Call& call, const at::Tensor& maps,
                                                          const at::Tensor& pixels,
                                                          const at::Tensor& of_result);

}  // namespace jitney::warp
