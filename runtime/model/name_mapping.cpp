#include "runtime/model/name_mapping.h"

#include <algorithm>

#include "jitney/error.h"
#include "runtime/common/text.h"
#include "runtime/common/values.h"
#include "runtime/model/arguments.h"

namespace jitney {
namespace {

std::vector<int64_t> pattern_of(const ValueSpec& spec) {
  std::vector<int64_t> pattern;
  for (const Dim& dim : *spec.shape) pattern.push_back(dim.size.value_or(-1));
  return pattern;
}

// Reshapes a tensor from one pattern to another. The sizes at the -1s of `from` fill those of `to`,
// in order.
c10::IValue reshaped(const c10::IValue& value, at::IntArrayRef from, std::vector<int64_t> to) {
  if (!value.isTensor()) return value;
  const at::Tensor& tensor = value.toTensor();
  auto free = to.begin();
  for (int64_t axis = 0; axis < std::min<int64_t>(std::ssize(from), tensor.dim()); ++axis) {
    free = std::find(free, to.end(), -1);
    if (from[axis] == -1 && free != to.end()) *free = tensor.size(axis);
  }
  return tensor.reshape(to);
}

}  // namespace

NamedValues MappedSignature::map_inputs(NamedValues given) const {
  check_inputs(signature.inputs, given);
  for (const ValueSpec& spec : signature.inputs) {
    if (!spec.optional && std::ranges::count(given, spec.name, &NamedValue::name) == 0) {
      fail<InputError>("input '", spec.name,
                       "' is missing; the inputs are: ", join_names(signature.inputs));
    }
  }
  for (NamedValue& input : given) {
    const auto spec = std::ranges::find(signature.inputs, input.name, &ValueSpec::name);
    if (spec == signature.inputs.end()) {
      fail<InputError>("there is no input '", input.name,
                       "'; the inputs are: ", join_names(signature.inputs));
    }
    const NameMapping& mapping = inputs[spec - signature.inputs.begin()];
    input.name = mapping.target;
    if (mapping.shape) input.value = reshaped(input.value, pattern_of(*spec), *mapping.shape);
  }
  return given;
}

NamedValues MappedSignature::map_outputs(const NamedValues& results) const {
  NamedValues named;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const NameMapping& mapping = outputs[i];
    const ValueSpec& spec = signature.outputs[i];
    const auto result = std::ranges::find(results, mapping.target, &NamedValue::name);
    if (result == results.end()) {
      fail<Error>("the model gave no '", mapping.target, "' for the output '", spec.name,
                  "'; it gave: ", join_names(results));
    }
    named.push_back({spec.name, mapping.shape
                                    ? reshaped(result->value, *mapping.shape, pattern_of(spec))
                                    : result->value});
  }
  return named;
}

}  // namespace jitney
