#include "ops/torch/warp/device.h"

#include <ATen/Context.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/stack.h>

#include "ops/kernels/cuda/warp.h"
#include "ops/torch/route.h"

namespace jitney::warp {
namespace {

using at::Tensor;

// Each image's map or, given the maps' gradients, its matrix's, as [batch, 3, 3] in float64.
Tensor per_image(const Call& call, const Tensor& of_maps = {}) {
  const c10::Device device = route_for(call.image) == Route::cuda ? call.image.device() : at::kCPU;
  const auto there = [&](const Tensor& t, c10::Device to) {
    return t.device() == to ? t : t.to(to);
  };
  const Tensor matrices = there(call.matrix, device);
  const Tensor gradients = of_maps.defined() ? there(of_maps, device).contiguous() : of_maps;
  const Tensor results =
      at::empty({call.problem.batch, 3, 3}, matrices.options().dtype(at::kDouble));
  run_cuda_kernel(
      results, call.problem.batch,
      cuda::WarpMatrices{
          matrices.const_data_ptr(),
          matrices.scalar_type() == at::kDouble,
          {matrices.numel() == 9 ? 0 : matrices.stride(0), matrices.stride(-2),
           matrices.stride(-1)},
          call.inverse,
          gradients.defined() ? static_cast<const Matrix*>(gradients.const_data_ptr()) : nullptr,
          static_cast<Matrix*>(results.mutable_data_ptr())});
  return there(results, call.image.device());
}

// (x, y, 1) for each pixel of one image.
Tensor pixels_of(const Tensor& images) {
  const int64_t width = images.size(-1);
  const Tensor index = at::arange(images.size(-2) * width, images.options().dtype(at::kLong));
  return at::stack({index.remainder(width), index.floor_divide(width), at::ones_like(index)}, 1)
      .to(at::kDouble);
}

// Tall tiles spread a block's set-up over more pixels, where there are enough to fill a GPU.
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
  const int64_t count = problem.batch * tiles.in_image();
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

void forward_on_device(Call call, const Tensor& result) {
  const Tensor maps = per_image(call);
  if (route_for(result) == Route::aten) {
    result.copy_(sample_with_aten(call, maps, pixels_of(result)).view(result.sizes()));
    return;
  }
  call.problem.maps = static_cast<const Matrix*>(maps.const_data_ptr());
  const auto run = [&]<class T>(T) {
    for_each_tile<cuda::WarpForward, T>(call.problem, result,
                                        describe(result, result.mutable_data_ptr()));
  };
  switch (call.problem.type) {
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

void backward_on_device(Call call, const Tensor& of_result, const Tensor& of_image,
                        const Tensor& of_matrix) {
  const bool for_image = of_image.numel() > 0;
  const bool for_matrix = of_matrix.numel() > 0;
  const Tensor maps = per_image(call);
  Tensor of_maps;
  if (route_for(of_result) == Route::aten) {
    const Tensor pixels = pixels_of(of_result);
    const auto [of_source, of_sums] = differentiate_with_aten(call, maps, pixels, of_result);
    of_maps = of_sums.mT().matmul(pixels);
    if (for_image) of_image.copy_(of_source.view(of_image.sizes()));
  } else {
    if (for_image && of_image.is_cuda()) {
      at::globalContext().alertNotDeterministic("the gradient of warp_perspective's image");
    }
    call.problem.maps = static_cast<const Matrix*>(maps.const_data_ptr());
    const int64_t tiles = tiles_of(call.problem, of_result).in_image();
    if (for_matrix) of_maps = at::empty({call.problem.batch, tiles, 3, 3}, maps.options());
    const auto run = [&]<class T>(T) {
      for_each_tile<cuda::WarpBackward, T>(
          call.problem, of_result, describe(of_result, of_result.const_data_ptr()),
          for_image ? describe(of_image, of_image.zero_().mutable_data_ptr()) : Images{},
          for_matrix ? static_cast<Matrix*>(of_maps.mutable_data_ptr()) : nullptr);
    };
    call.problem.type == PixelType::float64 ? run(double{}) : run(float{});
    if (for_matrix) of_maps = of_maps.sum(1);
  }
  if (!for_matrix) return;
  of_matrix.copy_(per_image(call, of_maps).sum_to_size(of_matrix.sizes()));
}

}  // namespace jitney::warp
