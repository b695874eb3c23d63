// Runs each step of an ensemble as an ordinary call of its model, as soon as its inputs exist. It
// has no thread: whoever finishes a step starts the next ones. A step's model is looked up for each
// call, so it can be reloaded at any time.
#pragma once

#include "runtime/serving/servables/runners/ensemble_plan.h"
#include "runtime/serving/servables/runners/turns.h"

namespace jitney::serving {

class Ensemble : public Runner {
 public:
  // Throws Error.
  Ensemble(Description given, const Blueprint& blueprint, bool has_batch_axis,
           Dispatcher& dispatcher, const Ensemble* predecessor);

  void submit(Call& call) override;
  [[nodiscard]] bool is_ready() const override;
  [[nodiscard]] size_t waiting() const override { return in_flight_; }

 private:
  struct Run;
  using Ready = c10::SmallVector<size_t, 4>;

  void begin(const std::shared_ptr<Run>& run);
  void start_step(const std::shared_ptr<Run>& run, size_t index);
  void end_step(const std::shared_ptr<Run>& run, size_t index, Outcome outcome);
  void finish(Run& run);
  [[nodiscard]] NamedValues outputs_of(Run& run) const;

  const EnsemblePlan plan_;
  const bool has_batch_axis_;
  Dispatcher& dispatcher_;
  std::atomic<size_t> in_flight_ = 0;
  // Otherwise a sequence's requests could overtake each other on their way to a stateful step.
  std::shared_ptr<Turns> turns_;
};

}  // namespace jitney::serving
