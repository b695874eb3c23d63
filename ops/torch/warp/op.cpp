// Checks the warp's arguments, allocates its results and calls the kernels.
#include <ATen/ops/empty_permuted.h>
#include <torch/library.h>

#include <cmath>
#include <vector>

#include "jitney/ops.h"
#include "ops/kernels/warp/homography.h"
#include "ops/kernels/warp/kernel.h"
#include "ops/torch/adapter.h"
#include "ops/torch/implementation.h"
#include "ops/torch/warp/device.h"

namespace jitney {
namespace warp {
namespace {

constexpr const char* kName = "warp_perspective";

PixelType pixel_type(const at::Tensor& image) {
  switch (image.scalar_type()) {
    case at::kByte:
      return PixelType::uint8;
    case at::kUInt16:
      return PixelType::uint16;
    case at::kHalf:
      return PixelType::float16;
    case at::kBFloat16:
      return PixelType::bfloat16;
    case at::kFloat:
      return PixelType::float32;
    case at::kDouble:
      return PixelType::float64;
    default:
      TORCH_CHECK(false, kName, ": image has dtype ", dtype_name(image),
                  "; convert it to uint8, uint16, float16, bfloat16, float32 or float64");
  }
}

void check_matrix(const at::Tensor& image, const at::Tensor& matrix) {
  TORCH_CHECK(matrix.scalar_type() == at::kFloat || matrix.scalar_type() == at::kDouble, kName,
              ": matrix has dtype ", dtype_name(matrix), "; convert it to float32 or float64");
  const bool has_valid_rank = matrix.dim() == 2 || matrix.dim() == 3;
  TORCH_CHECK(has_valid_rank && matrix.sym_size(-2) == 3 && matrix.sym_size(-1) == 3, kName,
              ": matrix has shape ", matrix.sym_sizes(), ", expected [3, 3] or [N, 3, 3]",
              has_valid_rank && matrix.sym_size(-2) == 2
                  ? "; append the row [0, 0, 1] to an affine matrix"
                  : "");
  if (matrix.dim() == 2) return;
  const c10::SymInt images = image.dim() == 4 ? image.sym_size(0) : 1;
  TORCH_CHECK(matrix.sym_size(0) == images || matrix.sym_size(0) == 1, kName, ": there are ",
              matrix.sym_size(0), " matrices for an image of shape ", image.sym_sizes(),
              "; pass one [3, 3] matrix, or [N, 3, 3] with images [N, C, H, W]");
}

// Checks the arguments, and returns a Problem whose source and maps are not yet set.
Problem check_arguments(const at::Tensor& image, const at::Tensor& matrix, std::string_view mode,
                        std::string_view border, double fill) {
  check_same_device(kName, image, {&matrix});
  TORCH_CHECK(image.dim() >= 2 && image.dim() <= 4, kName, ": image has shape ", image.sym_sizes(),
              ", expected [H, W], [C, H, W] or [N, C, H, W]");
  check_matrix(image, matrix);
  TORCH_CHECK(image.is_floating_point() || !std::isnan(fill), kName, ": fill is NaN, which ",
              dtype_name(image), " cannot hold; pass a number or convert the image to float32");
  Problem problem{};
  problem.type = pixel_type(image);
  problem.mode = parse_choice<Mode>(kName, "mode", mode, kModeNames);
  problem.border = parse_choice<Border>(kName, "border", border, kBorderNames);
  problem.fill = fill;
  return problem;
}

// An uninitialised tensor with the image's batch and channels. It is channels-last if the image is.
at::Tensor empty_image(const at::Tensor& image, c10::SymInt height, c10::SymInt width,
                       at::ScalarType dtype) {
  c10::SymDimVector sizes(image.sym_sizes().begin(), image.sym_sizes().end() - 2);
  sizes.append({std::move(height), std::move(width)});
  if (image.dim() == 2 || image.sym_size(-3) == 1 || image.sym_stride(-3) == 0 ||
      image.sym_stride(-3) >= image.sym_stride(-1)) {
    return empty_on(image, sizes, dtype);
  }
  if (image.dim() == 4) return empty_on(image, sizes, dtype, at::MemoryFormat::ChannelsLast);
  return at::empty_permuted_symint(sizes, {1, 2, 0}, image.options().dtype(dtype));
}

void set_source(Problem& problem, const at::Tensor& image) {
  TORCH_CHECK(image.numel() > 0, kName, ": image has shape ", image.sizes(),
              ", so there is no pixel to sample; pass an image of at least 1 x 1");
  TORCH_CHECK(std::max(image.size(-2), image.size(-1)) <= kMaxSide, kName, ": image has shape ",
              image.sizes(), ", and a side may be at most ", kMaxSide, "; warp it in parts");
  problem.type = pixel_type(image);
  problem.batch = image.dim() == 4 ? image.size(0) : 1;
  problem.channels = image.dim() >= 3 ? image.size(-3) : 1;
  problem.source = as_images(image, image.const_data_ptr());
}

// Computes the maps, owns them, and sets problem.maps.
struct Maps {
  std::vector<Homography> homographies;  // One per matrix.
  std::vector<Matrix> maps;              // One per image.

  Maps(Problem& problem, const at::Tensor& matrix, bool inverse) {
    const at::Tensor contiguous = matrix.contiguous();
    for (int64_t first = 0; first < contiguous.numel(); first += 9) {
      Matrix values{};
      if (contiguous.scalar_type() == at::kFloat) {
        std::copy_n(contiguous.const_data_ptr<float>() + first, 9, values.m);
      } else {
        std::copy_n(contiguous.const_data_ptr<double>() + first, 9, values.m);
      }
      maps.push_back(homographies.emplace_back(values, inverse).map());
    }
    maps.resize(problem.batch, Matrix(maps.front()));
    problem.maps = maps.data();
  }
};

at::Tensor forward(const at::Tensor& image, const at::Tensor& matrix, at::OptionalIntArrayRef size,
                   std::string_view mode, std::string_view border, double fill, bool inverse) {
  Problem problem = check_arguments(image, matrix, mode, border, fill);
  TORCH_CHECK(!size || (size->size() == 2 && std::min((*size)[0], (*size)[1]) >= 0), kName,
              ": size is ", *size, ", expected (height, width), neither negative");
  at::Tensor result = empty_image(image, size ? (*size)[0] : image.sym_size(-2),
                                  size ? (*size)[1] : image.sym_size(-1), image.scalar_type());
  if (image.is_meta() || result.numel() == 0) return result;
  set_source(problem, image);
  if (implementation_for(image) != Implementation::cpu) {
    forward_on_device({problem, image, matrix, inverse}, result);
    return result;
  }
  const Maps owned_maps(problem, matrix, inverse);
  run_kernel<Forward>(problem, as_images(result, result.mutable_data_ptr()));
  return result;
}

void store_matrix_gradient(const Maps& owned_maps, const std::vector<Matrix>& grad_maps,
                           const at::Tensor& result) {
  auto* out = result.mutable_data_ptr<double>();
  for (size_t n = 0; n < grad_maps.size(); ++n) {
    const size_t index = n % owned_maps.homographies.size();
    const Matrix gradient = owned_maps.homographies[index].matrix_gradient(grad_maps[n]);
    for (size_t k = 0; k < 9; ++k) out[9 * index + k] += gradient.m[k];
  }
}

// A gradient that is not requested is returned empty.
std::tuple<at::Tensor, at::Tensor> backward(const at::Tensor& grad, const at::Tensor& image,
                                            const at::Tensor& matrix, std::string_view mode,
                                            std::string_view border, double fill, bool inverse,
                                            bool for_image, bool for_matrix) {
  // Gradients are accumulated, which is inaccurate in 16 bits.
  const at::ScalarType compute_type = compute_dtype(image);
  Problem problem = check_arguments(image, matrix, mode, border, fill);
  check_same_device(kName, image, {&grad});
  TORCH_CHECK(
      image.is_floating_point() && grad.dim() == image.dim() &&
          grad.sym_sizes().slice(0, grad.dim() - 2) == image.sym_sizes().slice(0, image.dim() - 2),
      kName, ": a gradient of shape ", grad.sym_sizes(), " does not belong to a ",
      dtype_name(image), " image of shape ", image.sym_sizes());
  const at::Tensor grad_image =
      for_image ? empty_image(image, image.sym_size(-2), image.sym_size(-1), compute_type)
                : empty_on(image, {0}, compute_type);
  const at::Tensor grad_matrix = for_matrix
                                     ? empty_on(image, matrix.sym_sizes(), at::kDouble).zero_()
                                     : empty_on(image, {0}, at::kDouble);
  const at::Tensor source = as_dtype(image, compute_type);
  const at::Tensor incoming = as_dtype(grad, compute_type);
  if (image.is_meta() || grad.numel() == 0) {
    grad_image.zero_();
  } else if (set_source(problem, source); implementation_for(image) != Implementation::cpu) {
    backward_on_device({problem, source, matrix, inverse}, incoming, grad_image, grad_matrix);
  } else {
    const Maps owned_maps(problem, matrix, inverse);
    std::vector<Matrix> grad_maps(for_matrix ? problem.batch : 0);
    run_kernel<Backward>(
        problem,
        Gradients{.grad_result = as_images(incoming, incoming.const_data_ptr()),
                  .grad_source =
                      for_image ? as_images(grad_image, grad_image.mutable_data_ptr()) : Images{},
                  .grad_maps = for_matrix ? grad_maps.data() : nullptr});
    store_matrix_gradient(owned_maps, grad_maps, grad_matrix);
  }
  return {as_dtype(grad_image, image.scalar_type()), as_dtype(grad_matrix, matrix.scalar_type())};
}

void register_operators(torch::Library& m) {
  m.impl("warp_perspective", TORCH_FN(forward));
  m.impl("_warp_perspective_backward", TORCH_FN(backward));
}

JITNEY_REGISTER_FOR_ALL_DEVICES(register_operators)

}  // namespace
}  // namespace warp

at::Tensor warp_perspective(const at::Tensor& image, const at::Tensor& matrix,
                            at::OptionalIntArrayRef size, std::string_view mode,
                            std::string_view border, double fill, bool inverse) {
  static const auto op = find_operator<decltype(warp_perspective)>("jitney::warp_perspective");
  return op.call(image, matrix, size, mode, border, fill, inverse);
}

}  // namespace jitney
