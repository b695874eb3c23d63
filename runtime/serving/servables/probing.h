// Calls a model before it serves, on inputs that it may never have seen. Every call has a time
// limit.
#pragma once

#include "jitney/model.h"
#include "jitney/serving_options.h"

namespace jitney::serving {

class Prober {
 public:
  using Seconds = std::chrono::duration<double>;

  Prober(const Model& model, const QueueOptions& options);

  // The stored example, or else generated inputs that the model takes. Throws Error if the model
  // fails on the stored one.
  [[nodiscard]] std::optional<NamedValues> find_example() const;
  // Starts from the saved state. Returns nothing if the call fails.
  [[nodiscard]] std::optional<c10::IValue> try_call(NamedValues inputs) const {
    return try_call(std::move(inputs), limit_);
  }
  // The steps of a call on the example or else, if there is none, on inputs generated for
  // `called_with`. Throws InputError without either, and Error if the call fails.
  [[nodiscard]] std::vector<PlanStep> explain(const std::optional<Signature>& called_with) const;

  [[nodiscard]] Seconds limit() const { return limit_; }

 private:
  [[nodiscard]] std::optional<c10::IValue> try_call(NamedValues inputs, Seconds limit) const;

  const Model& model_;
  Seconds limit_;
};

}  // namespace jitney::serving
