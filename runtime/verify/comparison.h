// What "the same answer" means. docs/verification.md states the rule for users.
#pragma once

#include <functional>

#include "jitney/signature.h"

namespace jitney::verify {

struct Leniency {
  // Set this to compare across runtimes if the model rounds internally, to integers or to 16 bits:
  // a changed last bit may then move a value by a whole step. Floats and pixels pass with a
  // relative error (loss.h) of up to 3%.
  bool rounds = false;
  // An input held a NaN, which may reach more of the result than it does in the original.
  bool nan_spreads = false;
  // The original's own rounding noise excuses errors of any size, and not only small ones.
  bool any_noise = false;
};

// Returns equally valid answers of the original: those after a change in the last bits of its
// inputs, weights or intermediate values. They show how much rounding noise each element carries.
using PerturbedAnswers = std::function<std::vector<NamedValues>()>;

// Describes how two results differ, or returns std::nullopt if they are the same. Values are paired
// in order, and names must agree where both have one. `perturbed` is called at most once, and only
// if noise could change the verdict.
JITNEY_API std::optional<std::string> difference(const NamedValues& actual,
                                                 const NamedValues& expected,
                                                 Leniency leniency = {},
                                                 const PerturbedAnswers& perturbed = nullptr);

// The largest finite difference between two results that have the same shapes.
JITNEY_API double largest_error(const NamedValues& actual, const NamedValues& expected);

// Whether an operator, such as "jitney::quantized_linear", rounds its input to integers.
JITNEY_API bool rounds_to_integers(std::string_view op);

}  // namespace jitney::verify
