// The states of a model's open sequences.
#pragma once

#include <map>

#include "jitney/model.h"
#include "jitney/serving_options.h"
#include "runtime/serving/scheduling/job.h"
#include "runtime/serving/scheduling/state_merging.h"

namespace jitney::serving {

// A sequence is a strand, so its calls run one at a time. It belongs to the version that began it.
struct Sequence : Strand {
  Sequence(Model source, int64_t number, std::chrono::microseconds idle)
      : model(std::move(source)), version(number), max_idle(idle) {}

  // Returns the model with this sequence's state, which the first call creates, on a worker.
  const Model& stream() {
    if (!std::exchange(has_state, true)) model = model.stream();
    return model;
  }

  Model model;
  int64_t version;
  std::chrono::microseconds max_idle;
  bool has_state = false;
  // That of the endpoint on which it began, if that merges the steps of different sequences.
  std::shared_ptr<const StateLayout> layout;
  // The state's form and rows after the last step. The form is empty until the first has ended.
  std::string form;
  int64_t rows = 0;
  std::atomic<Clock::time_point> last_used = Clock::now();
};

// The open sequences of all versions of one model. They survive reloads. Thread-safe.
class Sequences {
 public:
  // The version that a call was routed to.
  struct Target {
    const Model& model;
    const QueueOptions& limits;
    int64_t version;
    bool was_named;  // If not, the call continues its sequence on whichever version has it.
  };

  // Calls `admit` with the call's sequence, or with null if the model has no state. Records the
  // call unless that throws. Throws InputError and Overloaded.
  void enter(const CallOptions& call, const Target& target,
             const std::function<void(std::shared_ptr<Sequence>)>& admit);

  [[nodiscard]] size_t count(int64_t version);

  // Frees the sequences that have been idle for too long, and returns whether there were any.
  bool purge();

 private:
  using Open = std::map<std::pair<std::string, int64_t>, std::shared_ptr<Sequence>>;

  [[nodiscard]] Open::iterator find(const std::string& id, const Target& target);

  std::mutex mutex_;
  Open open_;  // By id and version.
};

}  // namespace jitney::serving
