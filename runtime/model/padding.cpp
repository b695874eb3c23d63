#include "runtime/model/padding.h"

#include <ATen/ops/full.h>

#include <algorithm>
#include <span>

#include "runtime/common/values.h"

namespace jitney {
namespace {

bool hides_only_the_ends(const at::Tensor& mask, int hidden) {
  const at::Tensor values = mask.to(at::kDouble).contiguous();
  const auto length = static_cast<size_t>(values.size(1));
  for (int64_t i = 0; i < values.size(0); ++i) {
    const std::span row(values.const_data_ptr<double>() + i * length, length);
    const auto end = std::ranges::find_if(row, [&](double x) { return x != 1 - hidden; });
    if (end == row.begin() || std::count(end, row.end(), hidden) != row.end() - end) return false;
  }
  return true;
}

}  // namespace

at::Tensor first_positions(at::Tensor tensor, const Padding::Axes& axes, int64_t length) {
  for (const int64_t axis : axes) tensor = tensor.narrow(axis, 0, length);
  return tensor;
}

std::optional<int64_t> Padding::length_of(const NamedValues& given) const {
  const auto found = std::ranges::find(given, mask, &NamedValue::name);
  if (found == given.end() || !found->value.isTensor()) return std::nullopt;
  const at::Tensor& values = found->value.toTensor();
  if (values.dim() != 2 || !values.is_cpu() || values.is_complex()) return std::nullopt;
  const int64_t length = values.size(1);
  if (!covers(length)) return std::nullopt;
  size_t with_length = 0;
  for (const auto& [name, value] : given) {
    const auto axes = inputs.find(name);
    if (!value.isTensor()) continue;
    const at::Tensor& tensor = value.toTensor();
    if (axes == inputs.end()) {
      // An optional input that the example lacked may have a length too.
      if (std::ranges::count(unpadded, name) == 0) return std::nullopt;
      continue;
    }
    const auto fits = [&](int64_t axis) {
      return axis < tensor.dim() && tensor.size(axis) == length;
    };
    with_length += std::ranges::all_of(axes->second, fits) ? 1 : 0;
  }
  if (with_length != inputs.size() || !hides_only_the_ends(values, hidden)) return std::nullopt;
  return length;
}

bool Padding::is_length(const std::string& input, int64_t axis) const {
  const auto axes = inputs.find(input);
  return axes != inputs.end() && std::ranges::count(axes->second, axis) > 0;
}

at::Tensor Padding::concatenate(const std::string& input, at::TensorList parts,
                                int64_t length) const {
  const Axes& axes = inputs.at(input);
  std::vector<int64_t> shape = parts.front().sizes().vec();
  shape[0] = 0;
  for (const at::Tensor& part : parts) shape[0] += part.size(0);
  for (const int64_t axis : axes) shape[axis] = length;
  at::Tensor all = at::full(shape, input == mask ? hidden : 0, parts.front().options());
  int64_t row = 0;
  for (const at::Tensor& part : parts) {
    first_positions(all.narrow(0, row, part.size(0)), axes, part.size(axes.front())).copy_(part);
    row += part.size(0);
  }
  return all;
}

c10::IValue Padding::trimmed(const c10::IValue& result, int64_t length) const {
  size_t index = 0;
  return map_tensors(result, [&](const at::Tensor& output) {
    return first_positions(output, outputs.at(index++), length).contiguous();
  });
}

}  // namespace jitney
