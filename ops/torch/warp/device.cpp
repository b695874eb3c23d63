#include "ops/torch/warp/device.h"

#include <ATen/Context.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/stack.h>

#include "ops/kernels/cuda/warp.h"
#include "ops/torch/implementation.h"

namespace jitney::warp {
namespace {

using at::Tensor;

// Returns each image's map or, if `grad_maps` is defined, the gradient of each image's matrix. The
// result is [batch, 3, 3] in float64.
Tensor convert_matrices(const Arguments& arguments, const Tensor& grad_maps = {}) {
  const c10::Device device = implementation_for(arguments.image) == Implementation::cuda
                                 ? arguments.image.device()
                                 : at::kCPU;
  const auto to_device = [&](const Tensor& t, c10::Device to) {
    return t.device() == to ? t : t.to(to);
  };
  const Tensor matrices = to_device(arguments.matrix, device);
  const Tensor gradients =
      grad_maps.defined() ? to_device(grad_maps, device).contiguous() : grad_maps;
  const Tensor results =
      at::empty({arguments.problem.batch, 3, 3}, matrices.options().dtype(at::kDouble));
  run_cuda_kernel(
      results, arguments.problem.batch,
      cuda::WarpMatrices{
          matrices.const_data_ptr(),
          matrices.scalar_type() == at::kDouble,
          {matrices.numel() == 9 ? 0 : matrices.stride(0), matrices.stride(-2),
           matrices.stride(-1)},
          arguments.inverse,
          gradients.defined() ? static_cast<const Matrix*>(gradients.const_data_ptr()) : nullptr,
          static_cast<Matrix*>(results.mutable_data_ptr())});
  return to_device(results, arguments.image.device());
}

// The homogeneous coordinates (x, y, 1) of each pixel of one image.
Tensor pixel_coordinates(const Tensor& images) {
  const int64_t width = images.size(-1);
  const Tensor index = at::arange(images.size(-2) * width, images.options().dtype(at::kLong));
  return at::stack({index.remainder(width), index.floor_divide(width), at::ones_like(index)}, 1)
      .to(at::kDouble);
}

// Taller tiles amortise a thread block's set-up, once there are enough pixels to fill a GPU.
cuda::Tiles tiles_of(const Problem& problem, const Tensor& destination) {
  const int64_t pixels = problem.batch * destination.size(-2) * destination.size(-1);
  return {destination.size(-2), destination.size(-1),
          pixels >= 1 << 23   ? 32
          : pixels >= 1 << 20 ? 16
                              : 4};
}

template <template <class, int> class Work, class T, class... Fields>
void for_each_tile(const Problem& problem, const Tensor& destination, const Fields&... fields) {
  const cuda::Tiles tiles = tiles_of(problem, destination);
  const int64_t count = problem.batch * tiles.count_per_image();
  switch (problem.mode) {
    case Mode::nearest:
      return run_cuda_kernel(destination, count, Work<T, 1>{problem, tiles, fields...});
    case Mode::bilinear:
      return run_cuda_kernel(destination, count, Work<T, 2>{problem, tiles, fields...});
    case Mode::bicubic:
      return run_cuda_kernel(destination, count, Work<T, 4>{problem, tiles, fields...});
  }
}

}  // namespace

void forward_on_device(Arguments arguments, const Tensor& result) {
  const Tensor maps = convert_matrices(arguments);
  if (implementation_for(result) == Implementation::aten) {
    result.copy_(
        forward_with_aten(arguments, maps, pixel_coordinates(result)).view(result.sizes()));
    return;
  }
  arguments.problem.maps = static_cast<const Matrix*>(maps.const_data_ptr());
  const auto run = [&]<class T>(T) {
    for_each_tile<cuda::WarpForward, T>(arguments.problem, result,
                                        as_images(result, result.mutable_data_ptr()));
  };
  switch (arguments.problem.type) {
    case PixelType::uint8:
      return run(uint8_t{});
    case PixelType::uint16:
      return run(uint16_t{});
    case PixelType::float16:
      return run(cuda::Half{});
    case PixelType::bfloat16:
      return run(cuda::BFloat16{});
    case PixelType::float32:
      return run(float{});
    case PixelType::float64:
      return run(double{});
  }
}

void backward_on_device(Arguments arguments, const Tensor& grad_result, const Tensor& grad_image,
                        const Tensor& grad_matrix) {
  const bool for_image = grad_image.numel() > 0;
  const bool for_matrix = grad_matrix.numel() > 0;
  const Tensor maps = convert_matrices(arguments);
  Tensor grad_maps;
  if (implementation_for(grad_result) == Implementation::aten) {
    const Tensor pixels = pixel_coordinates(grad_result);
    const auto [grad_source, grad_homogeneous] =
        backward_with_aten(arguments, maps, pixels, grad_result);
    grad_maps = grad_homogeneous.mT().matmul(pixels);
    if (for_image) grad_image.copy_(grad_source.view(grad_image.sizes()));
  } else {
    if (for_image && grad_image.is_cuda()) {
      at::globalContext().alertNotDeterministic("the gradient of warp_perspective's image");
    }
    arguments.problem.maps = static_cast<const Matrix*>(maps.const_data_ptr());
    const int64_t tiles = tiles_of(arguments.problem, grad_result).count_per_image();
    if (for_matrix) grad_maps = at::empty({arguments.problem.batch, tiles, 3, 3}, maps.options());
    const auto run = [&]<class T>(T) {
      for_each_tile<cuda::WarpBackward, T>(
          arguments.problem, grad_result, as_images(grad_result, grad_result.const_data_ptr()),
          for_image ? as_images(grad_image, grad_image.zero_().mutable_data_ptr()) : Images{},
          for_matrix ? static_cast<Matrix*>(grad_maps.mutable_data_ptr()) : nullptr);
    };
    arguments.problem.type == PixelType::float64 ? run(double{}) : run(float{});
    if (for_matrix) grad_maps = grad_maps.sum(1);
  }
  if (!for_matrix) return;
  grad_matrix.copy_(convert_matrices(arguments, grad_maps).sum_to_size(grad_matrix.sizes()));
}

}  // namespace jitney::warp
