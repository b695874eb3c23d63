#include "runtime/engine/program/lowering.h"

#include <cfloat>
#include <cmath>

#include "runtime/engine/program/promotion.h"

namespace jitney::engine {
namespace {

constexpr const char* kOtherDType = "a tensor is not float32";

std::optional<double> number_in(const Value& value) {
  if (const auto* real = std::get_if<double>(&value)) return *real;
  if (const auto* integer = std::get_if<int64_t>(&value)) return static_cast<double>(*integer);
  if (const auto* flag = std::get_if<bool>(&value)) return *flag ? 1 : 0;
  const auto* constant = std::get_if<ConstantPtr>(&value);
  return constant == nullptr ? std::nullopt : (*constant)->scalar;
}

double within_float_range(double number) {
  require(!std::isfinite(number) || std::abs(number) <= FLT_MAX);
  return number;
}

}  // namespace

double Arguments::number(size_t i) const {
  const std::optional<double> number = number_in((*this)[i]);
  require(number.has_value());
  return within_float_range(*number);
}

Dims Arguments::integers(size_t i) const {
  Dims dims;
  for (const Value& item : list(i)) {
    dims.push_back(get<int64_t>(item));
    require(dims[-1] >= -INT32_MAX && dims[-1] <= INT32_MAX, "a size is too large");
  }
  return dims;
}

Dims Arguments::integers(size_t i, int count) const {
  const Dims given = integers(i);
  require(given.size() == 1 || given.size() == count);
  return given.size() == count ? given : Dims::filled(count, given[0]);
}

Node* Arguments::converted_number(const Value& value, DType dtype) {
  const std::optional<double> number = number_in(value);
  require(number.has_value());
  if (storage_of(dtype) == DType::float32) {
    require(dtype == DType::float32 || *number == 0 || *number == 1);
    return graph.add(op::Scalar{static_cast<float>(within_float_range(*number))}, {}, {}, dtype);
  }
  if (dtype == DType::float64) return graph.literal(make_scalar(dtype, *number));
  // A double holds every integer below this. torch's operators disagree on what to do with a
  // number that does not fit in uint8.
  const bool fits =
      dtype == DType::uint8 ? *number >= 0 && *number <= UINT8_MAX : std::abs(*number) < 0x1p53;
  require(fits && *number == std::trunc(*number), "a number does not fit in the tensor's dtype");
  return graph.literal(make_scalar(dtype, static_cast<int64_t>(*number)));
}

Node* Arguments::converted(const Value& value, DType dtype) {
  require(is_known(dtype), kUnknownDType);
  const auto* constant = std::get_if<ConstantPtr>(&value);
  if (constant != nullptr ? (*constant)->scalar.has_value()
                          : !std::holds_alternative<Node*>(value)) {
    return converted_number(value, dtype);
  }
  Node* node = constant != nullptr ? graph.literal(*constant) : get<Node*>(value);
  require(node->sizes.product() > 0, "a tensor is empty");
  require(is_known(node->dtype), kUnknownDType);
  // The processor decides what a float becomes that is too large for an integer.
  require(kind_of(node->dtype) <= kind_of(dtype), "it converts floats to integers");
  const DType stored = node->is<op::Input, op::Literal>() ? node->dtype : storage_of(node->dtype);
  return stored == storage_of(dtype) ? node : graph.add(op::Convert{}, {node}, node->sizes, dtype);
}

Node* Arguments::floats(const Value& value) {
  require(dtype_of(value) == DType::float32, kOtherDType);
  return tensor(value);
}

Node* Arguments::mask(size_t i) {
  require(dtype_of((*this)[i]) == DType::boolean);
  return tensor(i);
}

void Arguments::require_float_result(size_t i) const {
  require(is_none(i) || integer(i) == static_cast<int64_t>(DType::float32),
          "its result is not float32");
}

const ConstantPtr& Arguments::weight(const Value& value, int rank) {
  require(std::holds_alternative<ConstantPtr>(value), "its weights are not constant");
  const auto& constant = std::get<ConstantPtr>(value);
  require(constant->dtype == DType::float32, kOtherDType);
  require(constant->sizes.size() == rank && constant->sizes.product() > 0);
  return constant;
}

std::vector<float> Arguments::parameter(const Value& value, const Dims& sizes) {
  if (std::holds_alternative<std::monostate>(value)) return {};
  const Constant& constant = *weight(value, sizes.size());
  require(constant.sizes == sizes);
  return values_of(constant);
}

const Dims& Arguments::sizes_of(const Value& tensor) {
  const auto* constant = std::get_if<ConstantPtr>(&tensor);
  return constant != nullptr ? (*constant)->sizes : get<Node*>(tensor)->sizes;
}

DType Arguments::dtype_of(const Value& tensor) {
  const auto* constant = std::get_if<ConstantPtr>(&tensor);
  return constant != nullptr ? (*constant)->dtype : get<Node*>(tensor)->dtype;
}

int64_t Arguments::wrap_axis(int64_t axis, int rank) {
  require(axis >= -rank && axis < rank);
  return axis < 0 ? axis + rank : axis;
}

bool is_layer(const Lowering& lowering) {
  const auto lists = [&](std::span<const Lowering> table) {
    return std::ranges::any_of(table, [&](const Lowering& entry) { return &entry == &lowering; });
  };
  return lists(product_lowerings()) || lists(convolution_lowerings()) ||
         lists(attention_lowerings()) || lists(recurrent_lowerings()) ||
         lists(quantized_lowerings());
}

LoweringIndex::LoweringIndex(std::initializer_list<std::span<const Lowering>> tables) {
  for (const std::span<const Lowering> table : tables) {
    for (const Lowering& lowering : table) {
      for (size_t start = 0; start < lowering.names.size();) {
        const size_t end = std::min(lowering.names.find(' ', start), lowering.names.size());
        by_name_.emplace(lowering.names.substr(start, end - start), &lowering);
        start = end + 1;
      }
    }
  }
}

const Lowering* LoweringIndex::find(std::string_view name) const {
  constexpr std::string_view kDefault = "aten::";
  const auto found =
      by_name_.find(name.starts_with(kDefault) ? name.substr(kDefault.size()) : name);
  return found == by_name_.end() ? nullptr : found->second;
}

const Lowering* find_lowering(std::string_view name) {
  static const LoweringIndex index{
      structure_lowerings(),   view_lowerings(),      copy_lowerings(),
      elementwise_lowerings(), product_lowerings(),   convolution_lowerings(),
      resampling_lowerings(),  reduction_lowerings(), normalization_lowerings(),
      attention_lowerings(),   recurrent_lowerings(), quantized_lowerings(),
      own_operator_lowerings()};
  return index.find(name);
}

}  // namespace jitney::engine
