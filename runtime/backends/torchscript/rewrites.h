// Chooses, for each call, between a method's rewritten graph and its original.
#pragma once

#include <deque>

#include "runtime/backends/torchscript/call_forms.h"
#include "runtime/backends/torchscript/callable.h"
#include "runtime/backends/torchscript/optimizer.h"

namespace jitney::torchscript {

// A rewrite answers a call only after it has passed its check on that form of call
// (call_forms.h). Any thread may call.
class Rewrites {
 public:
  // Is told what was done to the model and how that was checked, whenever this changes. The
  // second argument is ModelInfo::precision_error.
  using Report = std::function<void(std::vector<std::string>, std::optional<double>)>;

  // `originals` and `state` must outlive this.
  Rewrites(Optimized optimized, const std::vector<Callable>& originals, const Attributes& state,
           Report report);

  // Checks each method on its stored example, which is empty if it has none. False if a check
  // fails, and these rewrites should then be dropped. Call it once, before any call.
  bool check_examples(const torch::jit::Module& saved,
                      const std::vector<std::optional<std::vector<c10::IValue>>>& examples);

  c10::IValue call(size_t method, const c10::IValue& self, std::vector<c10::IValue> arguments);

  // The engine frees the weights that it has packed. They are back while `work` runs.
  void with_original_weights(const std::function<void()>& work) const;

  [[nodiscard]] bool uses_bfloat16() const { return uses_bfloat16_; }

 private:
  // Whether the rewrite may answer. Nothing if the original refuses these arguments. Needs a lease.
  std::optional<bool> check(size_t method, const torch::jit::Module& self,
                            const std::vector<c10::IValue>& arguments, const char* occasion);
  void report() const;

  const std::vector<Callable>& originals_;
  const Attributes& state_;
  std::vector<Callable> rewritten_;
  std::deque<CallForms> forms_;  // For each method.
  std::shared_ptr<EngineMemory> memory_;
  bool uses_bfloat16_;
  Report report_;

  std::mutex checking_;  // Guards what follows, and the writing of `forms_`.
  std::vector<std::string> steps_;
  const char* passed_on_ = nullptr;
  std::string failure_;
  std::optional<double> precision_error_;
};

}  // namespace jitney::torchscript
