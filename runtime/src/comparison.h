// What "the same answer" means. python/jitney/comparison.py has the same tolerances.
#pragma once

#include "jitney/signature.h"

namespace jitney {

// How two results differ, or nothing if they are the same. In a `lossy` model, which rounds to
// integers inside, a difference in the last bit may move a value by a whole step.
std::optional<std::string> difference(const NamedValues& actual, const NamedValues& expected,
                                      bool lossy);

}  // namespace jitney
