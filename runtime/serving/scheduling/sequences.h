// The states of a model's open sequences.
#pragma once

#include <unordered_map>

#include "jitney/model.h"
#include "jitney/serving_options.h"
#include "runtime/serving/scheduling/scheduler.h"

namespace jitney::serving {

// A sequence is a strand, so its calls run one at a time.
struct Sequence : Strand {
  explicit Sequence(Model source) : model(std::move(source)) {}

  // Returns the model with this sequence's state, which the first call creates, on a worker.
  const Model& stream() {
    if (!std::exchange(has_state, true)) model = model.stream();
    return model;
  }

  Model model;  // The model version on which the sequence began.
  bool has_state = false;
  std::atomic<Clock::time_point> last_used = Clock::now();
};

// A model's open sequences, which survive reloads of the model. Thread-safe.
class Sequences {
 public:
  // Calls `admit` with the call's sequence, and records the call unless that throws.
  // Throws InputError and Overloaded.
  void enter(const CallOptions& call, const Model& model, const QueueOptions& limits,
             const std::function<void(std::shared_ptr<Sequence>)>& admit);

 private:
  std::mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<Sequence>> open_;
  Clock::time_point next_purge_{};
};

}  // namespace jitney::serving
