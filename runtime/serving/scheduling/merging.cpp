#include "runtime/serving/scheduling/merging.h"

#include <ATen/ops/cat.h>
#include <c10/core/GradMode.h>

#include <algorithm>

namespace jitney::serving {
namespace {

bool same_setting(const c10::IValue& a, const c10::IValue& b) {
  if (!a.isTensor() || !b.isTensor()) return a.tagKind() == b.tagKind() && a == b;
  const at::Tensor& x = a.toTensor();
  const at::Tensor& y = b.toTensor();
  return x.is_cpu() && y.is_cpu() && x.dtype() == y.dtype() && x.sizes() == y.sizes() &&
         x.is_contiguous() && y.is_contiguous() &&
         (x.numel() == 0 || std::memcmp(x.const_data_ptr(), y.const_data_ptr(), x.nbytes()) == 0);
}

}  // namespace

Merger::Merger(const Model& model) {
  const std::vector<ValueSpec>& specs = model.signature().inputs;
  for (const ValueSpec& spec : specs) {
    const bool scalar = spec.shape && spec.shape->empty();
    if (scalar || spec.type.find("Tensor") == std::string::npos) {
      settings_.push_back(spec.name);
    } else if (spec.shape && spec.shape->front().size && !spec.optional) {
      has_free_rows_ = false;
    }
  }
  // The weights of an ONNX file that a request may replace.
  for (const c10::Argument& argument : model.schema().arguments()) {
    if (model.info().format == "onnx" && argument.default_value() &&
        std::ranges::count(specs, argument.name(), &ValueSpec::name) == 0) {
      settings_.push_back(argument.name());
    }
  }
}

bool Merger::has_rows(const NamedValue& input) const {
  return input.value.isTensor() && std::ranges::count(settings_, input.name) == 0;
}

std::optional<int64_t> Merger::rows_of(const NamedValues& inputs) const {
  std::optional<int64_t> rows;
  for (const NamedValue& input : inputs) {
    if (!has_rows(input)) continue;
    const at::Tensor& tensor = input.value.toTensor();
    if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.dim() == 0) return {};
    if (tensor.size(0) == 0 || tensor.size(0) != rows.value_or(tensor.size(0))) return {};
    rows = tensor.size(0);
  }
  return rows;
}

bool Merger::fit_together(const NamedValues& a, const NamedValues& b,
                          const Padding* padding) const {
  return std::ranges::equal(a, b, [&](const NamedValue& x, const NamedValue& y) {
    if (x.name != y.name || x.value.isTensor() != y.value.isTensor()) return false;
    if (!has_rows(x)) return same_setting(x.value, y.value);
    const at::Tensor& p = x.value.toTensor();
    const at::Tensor& q = y.value.toTensor();
    if (p.dtype() != q.dtype() || p.device() != q.device() || p.dim() != q.dim()) return false;
    for (int64_t axis = 1; axis < p.dim(); ++axis) {
      if (p.size(axis) == q.size(axis)) continue;
      if (padding == nullptr || !padding->is_length(x.name, axis)) return false;
    }
    return true;
  });
}

NamedValues Merger::merge(std::span<const NamedValues* const> requests, const Padding* padding,
                          int64_t length) const {
  const c10::AutoGradMode no_grad(false);
  NamedValues merged = *requests.front();
  std::vector<at::Tensor> parts(requests.size());
  for (size_t i = 0; i < merged.size(); ++i) {
    if (!has_rows(merged[i])) continue;
    std::ranges::transform(requests, parts.begin(), [&](const NamedValues* inputs) {
      return (*inputs)[i].value.toTensor();
    });
    const bool pads = padding != nullptr && padding->inputs.contains(merged[i].name);
    merged[i].value = pads ? padding->concatenate(merged[i].name, parts, length) : at::cat(parts);
  }
  return merged;
}

}  // namespace jitney::serving
