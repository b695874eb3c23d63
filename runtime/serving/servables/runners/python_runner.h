// Queues the requests of a Python model, and hands them to its processes in batches.
//
// Its workers are its own, one for each process. They only wait, so a model that calls other models
// never holds a worker that those need.
#pragma once

#include "runtime/serving/servables/runners/instances.h"

namespace jitney::serving {

class PythonRunner : public Runner {
 public:
  PythonRunner(Description given, const Blueprint& blueprint, bool has_batch_axis,
               Dispatcher& dispatcher);

  void submit(Call& call) override;
  void tick(bool gives_up) override;
  void stop() override;
  [[nodiscard]] bool is_ready() const override;
  [[nodiscard]] size_t waiting() const override;

  [[nodiscard]] const Instances& instances() const { return *instances_; }

 private:
  class Queue;
  struct Lane {
    std::shared_ptr<JobQueue> queue;
    std::unique_ptr<Scheduler> scheduler;
  };

  const std::shared_ptr<Instances> instances_;
  const std::vector<std::string> ragged_;
  const bool has_batch_axis_;
  // One for all instances or, where sequences stay on their instances, one for each.
  std::vector<Lane> lanes_;
};

}  // namespace jitney::serving
