#include "runtime/backends/torchscript/rewrites.h"

#include <iomanip>

#include "runtime/backends/torchscript/rewrite_check.h"
#include "runtime/common/interruption.h"
#include "runtime/common/step_recorder.h"

namespace jitney::torchscript {
namespace {

// Autocast finds operators by name, so it would treat the ones that we substitute otherwise.
bool is_autocast_on() {
  return !c10::impl::tls_local_dispatch_key_set().excluded_.has_all(
      c10::DispatchKeySet({c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastCUDA}));
}

}  // namespace

Rewrites::Rewrites(Optimized optimized, const std::vector<Callable>& originals,
                   const Attributes& state, Report report)
    : originals_(originals),
      state_(state),
      rewritten_(std::move(optimized.methods)),
      forms_(originals.size()),
      memory_(std::move(optimized.memory)),
      uses_bfloat16_(optimized.uses_bfloat16),
      report_(std::move(report)),
      steps_(std::move(optimized.steps)) {
  this->report();
}

bool Rewrites::check_examples(
    const torch::jit::Module& saved,
    const std::vector<std::optional<std::vector<c10::IValue>>>& examples) {
  const Weights::Lease lease(memory_->weights, Weights::Lease::Fill::all);
  for (size_t i = 0; i < examples.size(); ++i) {
    if (!examples[i] || check(i, saved, *examples[i], "the example").value_or(true)) continue;
    lease.keep();
    passed_on_ = nullptr;
    report();
    return false;
  }
  return true;
}

c10::IValue Rewrites::call(size_t method, const c10::IValue& self,
                           std::vector<c10::IValue> arguments) {
  std::optional<bool> passed = is_autocast_on() ? false : forms_[method].passed(form_of(arguments));
  if (passed != true) {
    const Weights::Lease lease(memory_->weights, Weights::Lease::Fill::all);
    if (!passed) passed = check(method, self.toModule(), arguments, "the first call");
    if (passed == false) lease.keep();
    if (passed != true) return originals_[method].run(self, std::move(arguments));
  }
  return rewritten_[method].run(self, std::move(arguments));
}

void Rewrites::with_original_weights(const std::function<void()>& work) const {
  const Weights::Lease lease(memory_->weights, Weights::Lease::Fill::all);
  work();
}

std::optional<bool> Rewrites::check(size_t method, const torch::jit::Module& self,
                                    const std::vector<c10::IValue>& arguments,
                                    const char* occasion) {
  const uint64_t form = form_of(arguments);
  const std::scoped_lock lock(checking_);
  if (const auto known = forms_[method].passed(form)) return known;
  const StepRecorder::Pause unrecorded;
  std::optional<verify::Verdict> verdict;
  try {
    verdict = check_rewrite(rewritten_[method], originals_[method], self, state_, arguments,
                            uses_bfloat16_);
  } catch (const c10::Error& error) {
    throw_unless_caused_by_inputs(error);
    const std::string cause = error.what_without_backtrace();
    verdict = {verify::Verdict::Outcome::wrong, 0, 0, "the check failed: " + cause};
  }
  if (!verdict) return std::nullopt;
  const bool passed = verdict->outcome == verify::Verdict::Outcome::same;
  forms_[method].record(form, passed);
  if (passed && passed_on_ == nullptr) passed_on_ = occasion;
  if (passed && uses_bfloat16_)
    precision_error_ = std::max(precision_error_.value_or(0), verdict->error);
  if (!passed) failure_ = verdict->problem.substr(0, verdict->problem.find('\n'));
  report();
  return passed;
}

void Rewrites::report() const {
  const std::string reason = "since they would change the answer: " + failure_;
  if (passed_on_ == nullptr && !failure_.empty()) return report_({"none, " + reason}, {});
  std::vector<std::string> lines = steps_;
  lines.push_back(passed_on_ == nullptr ? "to be checked against the original on the first call"
                                        : c10::str("checked against the original on ", passed_on_));
  if (!failure_.empty()) lines.push_back("not used for some forms of call, " + reason);
  if (precision_error_) {
    lines.push_back(
        c10::str("bfloat16, with a relative error of ", std::setprecision(2), *precision_error_));
  }
  report_(std::move(lines), precision_error_);
}

}  // namespace jitney::torchscript
