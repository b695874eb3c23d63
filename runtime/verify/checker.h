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

// Makes some calls with perturbations, and returns the answers to the last call (see
// PerturbedAnswers).
using Perturber = std::function<std::vector<NamedValues>(Calls)>;

// Measures the original's noise by changing the last bits of its inputs.
JITNEY_API Perturber perturbing_inputs(Subject original);

struct Verdict {
  enum class Outcome : uint8_t { same, refused, wrong };

  Outcome outcome = Outcome::same;
  size_t agreed = 0;    // How many calls agreed, counting from the first.
  double error = 0;     // The largest absolute error among those calls.
  std::string problem;  // What went wrong in the first call that did not agree.
};

// Runs as many of the calls as there are `expected` answers, and compares the results. Leniency for
// spreading NaN applies only from the first call whose inputs hold a NaN.
JITNEY_API Verdict check(const Subject& candidate, Calls calls,
                         std::span<const NamedValues> expected, const Perturber& perturber,
                         Leniency leniency = {});

// Searches for generated inputs, with the example's dtypes and shapes, that the model accepts. They
// hold none of the example's data, so a file can store them in its place.
JITNEY_API std::optional<NamedValues> find_stand_in(const Subject& model,
                                                    const NamedValues& example);

// Whether an answer is free of NaN and infinity, which would hide errors earlier in the
// computation.
bool is_finite(const NamedValues& answer);

}  // namespace jitney::verify
