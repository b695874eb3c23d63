#include "runtime/serving/servables/runners/arrays.h"

#include "jitney/error.h"
#include "runtime/common/text.h"
#include "runtime/common/text_arrays.h"
#include "runtime/common/values.h"
#include "runtime/model/arguments.h"

namespace jitney::serving {

std::vector<int64_t> shape_of_array(const c10::IValue& array) {
  return array.isTensor() ? array.toTensor().sizes().vec() : text_array(array, std::nullopt).shape;
}

c10::IValue array_from_output(const c10::IValue& value, const ValueSpec* spec) {
  if (value.isTensor()) return value;
  c10::TypePtr element = value.type();
  while (element->kind() == c10::TypeKind::ListType) element = element->containedType(0);
  if (element->kind() != c10::TypeKind::StringType) return to_array(value);
  const TextArray text = text_array(value, spec == nullptr ? std::nullopt : spec->shape);
  return nest_text(text.strings, text.shape.empty() ? std::vector<int64_t>{1} : text.shape);
}

c10::IValue input_from_array(c10::IValue array, const ValueSpec& spec) {
  if (array.isTensor() || has_nested_text(spec)) return array;
  const TextArray text = text_array(array, std::nullopt);
  return nest_text(text.strings, {std::ssize(text.strings)});
}

c10::IValue with_rank_of(c10::IValue array, const ValueSpec& spec) {
  if (!spec.shape || spec.shape->empty()) return array;
  const auto rank = std::ssize(*spec.shape);
  if (array.isTensor() && array.toTensor().dim() == rank) return array;
  std::vector<int64_t> shape = shape_of_array(array);
  if (std::ssize(shape) + 1 == rank && !spec.shape->front().size) {
    shape.insert(shape.begin(), 1);
  } else if (std::ssize(shape) == rank + 1 && shape.front() == 1) {
    shape.erase(shape.begin());
  } else {
    return array;
  }
  if (array.isTensor()) return array.toTensor().reshape(shape);
  return nest_text(text_array(array, std::nullopt).strings, shape);
}

const ValueSpec* find_spec(const std::vector<ValueSpec>& specs, std::string_view name) {
  const auto found = std::ranges::find(specs, name, &ValueSpec::name);
  return found == specs.end() ? nullptr : &*found;
}

void check_arrays(const std::vector<ValueSpec>& specs, const NamedValues& inputs) {
  for (const auto& [name, value] : inputs) {
    const ValueSpec* spec = find_spec(specs, name);
    if (spec == nullptr) {
      fail<InputError>("there is no input '", name, "'; the inputs are: ", join_names(specs));
    }
    const auto fits = [](int64_t size, const Dim& dim) { return size == dim.size.value_or(size); };
    const bool is_text = !value.isTensor();
    if (is_text != spec->is_text() ||
        (is_text && spec->shape &&
         !std::ranges::equal(shape_of_array(value), *spec->shape, fits))) {
      const std::string given =
          is_text ? c10::str("text", at::IntArrayRef(shape_of_array(value))) : describe(value);
      fail<InputError>("input '", name, "' is ", given, ", expected ", to_string(*spec));
    }
  }
  for (const ValueSpec& spec : specs) {
    const auto count = std::ranges::count(inputs, spec.name, &NamedValue::name);
    if (count > 1) fail<InputError>("input '", spec.name, "' is given twice");
    if (count == 0 && !spec.optional) {
      fail<InputError>("input '", spec.name, "' is missing; the inputs are: ", join_names(specs));
    }
  }
  check_inputs(specs, inputs);
}

}  // namespace jitney::serving
