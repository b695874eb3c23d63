// The warp's gradient, and its behaviour under autocast.
#include "ops/torch/autograd.h"

#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "jitney/ops.h"
#include "ops/torch/adapter.h"

namespace jitney::warp {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct WarpPerspective : torch::autograd::Function<WarpPerspective> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& image,
                            const at::Tensor& matrix, at::OptionalIntArrayRef size,
                            std::string_view mode, std::string_view border, double fill,
                            bool inverse) {
    context->save_for_backward({image, matrix});
    context->saved_data["mode"] = std::string(mode);
    context->saved_data["border"] = std::string(border);
    context->saved_data["fill"] = fill;
    context->saved_data["inverse"] = inverse;
    const at::AutoDispatchBelowADInplaceOrView below;
    return warp_perspective(image, matrix, size, mode, border, fill, inverse);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    static const auto op = find_operator<std::tuple<at::Tensor, at::Tensor>(
        const at::Tensor&, const at::Tensor&, const at::Tensor&, std::string_view, std::string_view,
        double, bool, bool, bool)>("jitney::_warp_perspective_backward");
    const variable_list saved = context->get_saved_variables();
    auto& options = context->saved_data;
    const bool for_image = context->needs_input_grad(0);
    const bool for_matrix = context->needs_input_grad(1);
    auto [grad_image, grad_matrix] =
        op.call(gradients[0], saved[0], saved[1], options["mode"].toStringView(),
                options["border"].toStringView(), options["fill"].toDouble(),
                options["inverse"].toBool(), for_image, for_matrix);
    variable_list result(7);
    if (for_image) result[0] = std::move(grad_image);
    if (for_matrix) result[1] = std::move(grad_matrix);
    return result;
  }
};

at::Tensor with_autograd(const at::Tensor& image, const at::Tensor& matrix,
                         at::OptionalIntArrayRef size, std::string_view mode,
                         std::string_view border, double fill, bool inverse) {
  if (image.is_floating_point() && needs_autograd(image, matrix)) {
    return WarpPerspective::apply(image, matrix, size, mode, border, fill, inverse);
  }
  const at::AutoDispatchBelowADInplaceOrView below;
  return warp_perspective(image, matrix, size, mode, border, fill, inverse);
}

// A matrix that a layer predicted under autocast arrives in 16 bits. The image keeps its dtype.
at::Tensor with_autocast(const at::Tensor& image, const at::Tensor& matrix,
                         at::OptionalIntArrayRef size, std::string_view mode,
                         std::string_view border, double fill, bool inverse) {
  const NoAutocast no_autocast;
  return warp_perspective(image, widen_to_float32(matrix), size, mode, border, fill, inverse);
}

TORCH_LIBRARY_IMPL(jitney, Autograd, m) {
  m.impl("warp_perspective", TORCH_FN(with_autograd));
  m.impl("_warp_perspective_backward", torch::autograd::autogradNotImplementedFallback());
}

TORCH_LIBRARY_IMPL(jitney, AutocastCPU, m) { m.impl("warp_perspective", TORCH_FN(with_autocast)); }
TORCH_LIBRARY_IMPL(jitney, AutocastCUDA, m) { m.impl("warp_perspective", TORCH_FN(with_autocast)); }

}  // namespace
}  // namespace jitney::warp
