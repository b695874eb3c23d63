// Runs a candidate, such as a rewritten graph or an exported file, beside its original.
#pragma once

#include <span>

#include "runtime/verify/comparison.h"

namespace jitney::verify {

// One call of a model, on the state that earlier calls left. Throws InputError to refuse.
using Call = std::function<NamedValues(const NamedValues&)>;
// Starts a model from its saved state.
using Subject = std::function<Call()>;
using Calls = std::span<const NamedValues>;

// The answers to the calls that the model takes, up to the first that it refuses.
JITNEY_API std::vector<NamedValues> answers_to(const Subject& model, Calls calls);

// The shaken answers (comparison.h) to the last of some calls.
using Shaker = std::function<std::vector<NamedValues>(Calls)>;

// Measures the original's noise by changing the last bits of its inputs.
JITNEY_API Shaker shaking_inputs(Subject original);

struct Verdict {
  enum class Outcome : uint8_t { same, refused, wrong };

  Outcome outcome = Outcome::same;
  size_t agreed = 0;    // So many calls, from the first.
  double error = 0;     // The largest absolute one among them.
  std::string problem;  // With the call that did not agree.
};

// Makes as many of the calls as there are `expected` answers. A NaN may spread only in and after a
// call whose inputs hold one.
JITNEY_API Verdict check(const Subject& candidate, Calls calls,
                         std::span<const NamedValues> expected, const Shaker& shaker,
                         Leniency leniency = {});

// Generated inputs of the example's form that the model takes, if any are found. They hold nothing
// of the example's data but its sizes.
JITNEY_API std::optional<NamedValues> find_stand_in(const Subject& model,
                                                    const NamedValues& example);

// Whether an answer has neither NaN nor infinity, which would hide the values before them.
bool is_finite(const NamedValues& answer);

}  // namespace jitney::verify
