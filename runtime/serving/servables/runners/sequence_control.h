// Triton's sequence batcher: it adds control inputs and implicit state to each request of a
// sequence, and passes it to the model, where it can join a batch with other sequences' requests.
#pragma once

#include "runtime/serving/servables/runners/blueprint.h"
#include "runtime/serving/servables/runners/dispatcher.h"
#include "runtime/serving/servables/runners/turns.h"

namespace jitney::serving {

class SequenceControl : public Runner {
 public:
  // `model` takes the control inputs and the state. `instances` is 0 unless it is users' Python.
  // The sequences that are open on `predecessor` go on there.
  SequenceControl(Description given, SequenceInputs inputs, Dispatcher::Model model,
                  size_t instances, Dispatcher& dispatcher, const SequenceControl* predecessor);

  void submit(Call& call) override;
  void tick(bool gives_up) override;
  [[nodiscard]] bool is_ready() const override;
  [[nodiscard]] size_t waiting() const override { return in_flight_; }
  [[nodiscard]] size_t open_sequences() const override;

 private:
  struct Version;
  struct Open;
  struct Table;
  struct Step;

  void begin(const std::shared_ptr<Step>& step);
  // Returns false if the step must wait for a seat. Throws. Needs the table's lock.
  bool find_sequence(Step& step);
  void run(const std::shared_ptr<Step>& step);
  void end(Step& step, Outcome outcome);
  void refuse(Step& step, const std::exception_ptr& error);
  void admit_waiting(bool gives_up);

  std::shared_ptr<const Version> version_;
  std::shared_ptr<Table> table_;
  Dispatcher& dispatcher_;
  std::atomic<size_t> in_flight_ = 0;
  std::deque<std::shared_ptr<Step>> backlog_;  // First steps that wait for a seat.
};

}  // namespace jitney::serving
