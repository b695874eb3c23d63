#include "runtime/verify/checker.h"

#include <algorithm>

#include "jitney/error.h"
#include "runtime/verify/elementwise.h"
#include "runtime/verify/inputs.h"
#include "runtime/verify/trial.h"

namespace jitney::verify {
namespace {

constexpr int kPerturbations = 3;

template <class F>
bool any_floats(const NamedValues& values, const F& test) {
  return std::ranges::any_of(values, [&](const NamedValue& named) {
    const c10::IValue& value = named.value;
    return value.isTensor() && is_inexact(value.toTensor()) &&
           test(dense_cpu(value.toTensor())).any().template item<bool>();
  });
}

// The message without the method's name and the inputs' shapes, which Model puts before the cause.
std::string cause_of(const InputError& refusal) {
  constexpr std::string_view kMark = ") failed: ";
  const std::string message = refusal.what();
  const size_t mark = message.find(kMark);
  return mark == std::string::npos ? message : message.substr(mark + kMark.size());
}

}  // namespace

std::vector<NamedValues> answers_to(const Subject& model, Calls calls) {
  std::vector<NamedValues> answers;
  const Call call = model();
  for (const NamedValues& inputs : calls) {
    try {
      answers.push_back(call(inputs));
    } catch (const InputError&) {
      break;
    }
  }
  return answers;
}

Perturber perturbing_inputs(Subject original) {
  return [original = std::move(original)](Calls calls) {
    std::vector<NamedValues> others;
    uint64_t seed = 2000;
    for (int i = 0; i < kPerturbations; ++i) {
      std::vector<NamedValues> changed(calls.begin(), calls.end());
      for (NamedValues& inputs : changed) {
        for (auto& [name, value] : inputs) {
          if (value.isTensor()) value = perturbed(value.toTensor(), ++seed);
        }
      }
      std::vector<NamedValues> answers = answers_to(original, changed);
      if (answers.size() == calls.size()) others.push_back(std::move(answers.back()));
    }
    return others;
  };
}

Verdict check(const Subject& candidate, Calls calls, std::span<const NamedValues> expected,
              const Perturber& perturber, Leniency leniency) {
  const Call call = candidate();
  Verdict verdict;
  bool seen_nan = false;
  for (size_t i = 0; i < std::min(calls.size(), expected.size()); ++i) {
    NamedValues actual;
    try {
      actual = call(calls[i]);
    } catch (const InputError& refusal) {
      return {Verdict::Outcome::refused, i, verdict.error, cause_of(refusal)};
    }
    seen_nan = seen_nan || (leniency.nan_spreads &&
                            any_floats(calls[i], [](const at::Tensor& x) { return x.isnan(); }));
    const auto others = [&] {
      return perturber ? perturber(calls.first(i + 1)) : std::vector<NamedValues>();
    };
    if (auto problem = difference(actual, expected[i],
                                  {leniency.rounds, seen_nan, leniency.any_noise}, others)) {
      return {Verdict::Outcome::wrong, i, verdict.error, std::move(*problem)};
    }
    verdict.error = std::max(verdict.error, largest_error(actual, expected[i]));
    ++verdict.agreed;
  }
  return verdict;
}

std::optional<NamedValues> find_stand_in(const Subject& model, const NamedValues& example) {
  Trial trial;
  const std::vector<NamedValues> real = answers_to(model, {&example, 1});
  trial.limit_loops();
  const bool should_be_finite = !real.empty() && is_finite(real.front());
  std::optional<NamedValues> taken;
  for (NamedValues& candidate : stand_ins(example)) {
    const std::vector<NamedValues> answers = answers_to(model, {&candidate, 1});
    if (answers.empty()) continue;
    if (!should_be_finite || is_finite(answers.front())) return std::move(candidate);
    if (!taken) taken = std::move(candidate);
  }
  return taken;
}

bool is_finite(const NamedValues& answer) {
  return !any_floats(answer, [](const at::Tensor& x) { return x.isfinite().logical_not(); });
}

}  // namespace jitney::verify
