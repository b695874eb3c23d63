// What the runtime puts in the place of aten::linear. It is never saved, and has no gradient.
#include <ATen/ops/linear.h>
#include <c10/core/GradMode.h>
#include <torch/library.h>

#include "adapter.h"
#include "linear/kernel.h"

namespace jitney::linear {
namespace {

// With more rows, or weights that stay in the cache, BLAS is as fast.
constexpr int64_t kMaxRows = 64;
constexpr int64_t kMinWeights = int64_t{1} << 17;

bool is_plain(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         tensor.scalar_type() == at::kFloat && !tensor.is_neg();
}

bool suits(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias) {
  const bool autocast = !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutocastCPU);
  if (autocast || c10::GradMode::is_enabled() || !is_plain(input) || !is_plain(weight))
    return false;
  if (weight.dim() != 2 || weight.numel() < kMinWeights || !weight.is_contiguous()) return false;
  if (bias.defined() && !(is_plain(bias) && bias.dim() == 1 && bias.size(0) == weight.size(0))) {
    return false;
  }
  return input.dim() > 0 && input.size(-1) == weight.size(1) && input.numel() > 0 &&
         input.numel() <= kMaxRows * weight.size(1) && cpu::active_isa() != cpu::Isa::generic;
}

at::Tensor linear(const at::Tensor& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& given_bias) {
  at::Tensor bias = given_bias.value_or(at::Tensor());
  if (!suits(input, weight, bias)) return at::linear(input, weight, given_bias);
  at::DimVector sizes(input.sizes());
  sizes.back() = weight.size(0);
  at::Tensor output = at::detail::empty_cpu(sizes, at::kFloat);
  const at::Tensor rows = input.contiguous();
  if (bias.defined()) bias = bias.contiguous();
  run_kernel<FewRows>(Problem{.rows = rows.numel() / weight.size(1),
                              .depth = weight.size(1),
                              .outputs = weight.size(0),
                              .input = rows.const_data_ptr<float>(),
                              .weight = weight.const_data_ptr<float>(),
                              .bias = bias.defined() ? bias.const_data_ptr<float>() : nullptr,
                              .output = output.mutable_data_ptr<float>()});
  return output;
}

TORCH_LIBRARY_FRAGMENT(jitney_runtime, m) {
  m.def("linear(Tensor input, Tensor weight, Tensor? bias) -> Tensor", linear);
}

}  // namespace
}  // namespace jitney::linear
