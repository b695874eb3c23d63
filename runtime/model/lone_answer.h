// What the checks of batching compare with: the answer that a request gets when it runs alone.
#pragma once

#include "jitney/model.h"
#include "runtime/verify/checker.h"

namespace jitney {

// Measures a model's rounding noise by changing the last bits of its inputs and of its weights.
// Token ids have no last bits, so a model of text shows its noise only through the weights.
verify::Perturber perturbing_weights(const Model& model);

struct LoneAnswer {
  [[nodiscard]] bool matches(const c10::IValue& batched, const verify::Perturber& perturber);

  std::vector<NamedValues> calls;  // From the saved state. `result` is that of the last.
  c10::IValue result;
  std::optional<std::vector<NamedValues>> perturbed = std::nullopt;  // Computed when needed.
};

}  // namespace jitney
