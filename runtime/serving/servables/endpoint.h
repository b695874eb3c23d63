// Queues one model's requests, runs them in batches, and records their statistics.
#pragma once

#include "jitney/model.h"
#include "jitney/serving_options.h"
#include "runtime/serving/scheduling/merging.h"
#include "runtime/serving/scheduling/scheduler.h"
#include "runtime/serving/scheduling/sequences.h"
#include "runtime/serving/scheduling/statistics.h"

namespace jitney::serving {

// A request in a queue. Its answer is first built, by succeed() or fail(), and delivered later, so
// that the answers of one batch leave together.
struct QueuedCall : Job {
  // If this throws, fail() is called. `shared` means that the result is a view of its batch's
  // result.
  virtual void succeed(const Model& model, c10::IValue result, bool shared) = 0;
  virtual void fail(const std::exception_ptr& error) = 0;
  virtual void deliver() = 0;

  NamedValues inputs;
  std::shared_ptr<Sequence> sequence;
};

// Throws Error unless the workers fit the thread budget.
Scheduler::Options plan_workers(std::optional<int> workers, size_t max_bytes);

class Endpoint : public JobQueue, public std::enable_shared_from_this<Endpoint> {
 public:
  // Pass the `sequences` and `statistics` of the endpoint that this one replaces to continue them.
  // Throws Error.
  Endpoint(const Model& model, const QueueOptions& options,
           std::shared_ptr<Sequences> sequences = std::make_shared<Sequences>(),
           std::shared_ptr<Statistics> statistics = std::make_shared<Statistics>());

  // Takes ownership of `call`, unless it throws Overloaded or InputError.
  void submit(Scheduler& scheduler, std::unique_ptr<QueuedCall>& call, CallOptions options);
  // Throws Overloaded if the queue is full, so that a request can be refused before it is decoded.
  void check_room() const;

  [[nodiscard]] const Model& model() const { return model_; }
  [[nodiscard]] const QueueOptions& options() const { return options_; }
  [[nodiscard]] const Deployed& decision() const { return decision_; }
  [[nodiscard]] const std::shared_ptr<Sequences>& sequences() const { return sequences_; }
  [[nodiscard]] const std::shared_ptr<Statistics>& statistics() const { return statistics_; }

 private:
  using Batch = std::span<std::unique_ptr<Job>>;

  [[nodiscard]] bool fit_together(const Job& first, const Job& other) const override;
  void run(Batch batch, int threads) override;
  void drop(Job& job, Dropped why) override;
  void answer(Batch batch);
  void record_failure(QueuedCall& call, Failure why, const std::exception_ptr& error);

  Model model_;
  QueueOptions options_;
  Merger merger_;
  Deployed decision_;
  std::shared_ptr<Sequences> sequences_;
  std::shared_ptr<Statistics> statistics_;
};

}  // namespace jitney::serving
