// Renames and reshapes a method's inputs and outputs, as a Triton config asks.
#pragma once

#include "jitney/signature.h"

namespace jitney {

struct MappedSignature {
  Signature signature;
  std::vector<NameMapping> inputs, outputs;  // In the order of `signature`.

  // Both throw InputError.
  [[nodiscard]] NamedValues map_inputs(NamedValues given) const;
  [[nodiscard]] NamedValues map_outputs(const NamedValues& results) const;
};

}  // namespace jitney
