// Other names and shapes for a method's inputs and outputs, as a Triton config gives them.
#pragma once

#include "jitney/signature.h"

namespace jitney {

struct Aliases {
  Signature outer;
  std::vector<Alias> inputs, outputs;  // In the order of `outer`.

  // Both throw InputError.
  [[nodiscard]] NamedValues inward(NamedValues given) const;
  [[nodiscard]] NamedValues outward(const NamedValues& results) const;
};

}  // namespace jitney
