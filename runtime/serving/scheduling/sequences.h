// The states of a model's open sequences.
#pragma once

#include <unordered_map>

#include "jitney/batcher.h"
#include "runtime/serving/scheduling/scheduler.h"

namespace jitney::batching {

// Its strand lets one call at a time use it.
struct Sequence : Strand {
  explicit Sequence(Model source) : model(std::move(source)) {}

  // The state is copied for the first call, on a worker.
  const Model& stream() {
    if (!std::exchange(has_state, true)) model = model.stream();
    return model;
  }

  Model model;  // The version on which it began.
  bool has_state = false;
  std::atomic<Clock::time_point> last_used = Clock::now();
};

// Outlives a model's reloads. Thread-safe.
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

}  // namespace jitney::batching
