#include "runtime/model/aliases.h"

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

// The free sizes of one pattern go, in order, to those of the other.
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

NamedValues Aliases::inward(NamedValues given) const {
  check_inputs(outer.inputs, given);
  for (const ValueSpec& spec : outer.inputs) {
    if (!spec.optional && std::ranges::count(given, spec.name, &NamedValue::name) == 0) {
      fail<InputError>("input '", spec.name,
                       "' is missing; the inputs are: ", join_names(outer.inputs));
    }
  }
  for (NamedValue& input : given) {
    const auto spec = std::ranges::find(outer.inputs, input.name, &ValueSpec::name);
    if (spec == outer.inputs.end()) {
      fail<InputError>("there is no input '", input.name,
                       "'; the inputs are: ", join_names(outer.inputs));
    }
    const Alias& alias = inputs[spec - outer.inputs.begin()];
    input.name = alias.target;
    if (alias.shape) input.value = reshaped(input.value, pattern_of(*spec), *alias.shape);
  }
  return given;
}

NamedValues Aliases::outward(const NamedValues& results) const {
  NamedValues named;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Alias& alias = outputs[i];
    const ValueSpec& spec = outer.outputs[i];
    const auto result = std::ranges::find(results, alias.target, &NamedValue::name);
    if (result == results.end()) {
      fail<Error>("the model gave no '", alias.target, "' for the output '", spec.name,
                  "'; it gave: ", join_names(results));
    }
    named.push_back({spec.name, alias.shape
                                    ? reshaped(result->value, *alias.shape, pattern_of(spec))
                                    : result->value});
  }
  return named;
}

}  // namespace jitney
