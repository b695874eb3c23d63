// What "the same answer" means. docs/verification.md states the rule for users.
#pragma once

#include <functional>

#include "jitney/signature.h"

namespace jitney::verify {

struct Leniency {
  // For another runtime, if the model rounds inside, to integers or to 16 bits: a changed last bit
  // may move a value by a whole step. Floats and pixels then pass with a relative error (loss.h) of
  // up to 3%.
  bool rounds = false;
  // An input held a NaN, which may reach more of the result than it does in the original.
  bool nan_spreads = false;
  // The original's own rounding noise excuses errors of any size, and not only small ones.
  bool any_noise = false;
};

// Gives other answers that the original has an equal right to: those after a change in the last
// bits of its inputs, weights or steps. They show how much rounding noise each element carries.
using ShakenAnswers = std::function<std::vector<NamedValues>()>;

// How two results differ, or nothing if they are the same. Values are paired in order, and names
// must agree where both have one. `shaken` is called at most once, and only if it can decide.
JITNEY_API std::optional<std::string> difference(const NamedValues& actual,
                                                 const NamedValues& expected,
                                                 Leniency leniency = {},
                                                 const ShakenAnswers& shaken = nullptr);

// The largest finite difference between two results that have the same shapes.
JITNEY_API double largest_error(const NamedValues& actual, const NamedValues& expected);

// Whether an operator, such as "jitney::quantized_linear", rounds its input to integers.
JITNEY_API bool rounds_to_integers(std::string_view op);

}  // namespace jitney::verify
