#include "runtime/model/lone_answer.h"

#include "runtime/common/flat_names.h"

namespace jitney {

verify::Perturber perturbing_weights(const Model& model) {
  // It holds a copy of every weight, and most checks pass without it.
  const auto perturbed = std::make_shared<std::optional<Model>>();
  return verify::perturbing_inputs([model, perturbed]() -> verify::Call {
    if (!*perturbed) *perturbed = model.perturbed();
    return [stream = (*perturbed)->clone()](const NamedValues& inputs) {
      return flatten_result(stream.call_flat(inputs));
    };
  });
}

bool LoneAnswer::matches(const c10::IValue& batched, const verify::Perturber& perturber) {
  return !verify::difference(flatten_result(batched), flatten_result(result), {}, [&] {
    if (!perturbed) perturbed = perturber(calls);
    return *perturbed;
  });
}

}  // namespace jitney
