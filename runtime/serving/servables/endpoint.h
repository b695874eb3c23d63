// A model that takes requests: it queues them, runs them in batches, and counts.
#pragma once

#include "jitney/service.h"
#include "runtime/serving/scheduling/merging.h"
#include "runtime/serving/scheduling/scheduler.h"
#include "runtime/serving/scheduling/sequences.h"
#include "runtime/serving/scheduling/statistics.h"

namespace jitney::batching {

// A request. Its answer is first made ready and then delivered, so that those of one batch leave
// together.
struct Call : Job {
  // May throw, and then fail() follows. With `shared`, the result lies in its batch's memory.
  virtual void succeed(const Model& model, c10::IValue result, bool shared) = 0;
  virtual void fail(const std::exception_ptr& error) = 0;
  virtual void deliver() = 0;

  NamedValues inputs;
  std::shared_ptr<Sequence> sequence;
};

// Throws Error unless the workers fit the thread budget.
Scheduler::Options plan_workers(std::optional<int> workers, size_t max_bytes);

class Endpoint : public Lane, public std::enable_shared_from_this<Endpoint> {
 public:
  // The last two may be those of the model that this one replaces. Throws Error.
  Endpoint(const Model& model, const QueueOptions& options,
           std::shared_ptr<Sequences> sequences = std::make_shared<Sequences>(),
           std::shared_ptr<Statistics> statistics = std::make_shared<Statistics>());

  // Leaves `call` with the caller only if it throws: Overloaded or InputError.
  void submit(Scheduler& scheduler, std::unique_ptr<Call>& call, CallOptions options);
  // Throws Overloaded if submit() would, so that a request need not be decoded to learn it.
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
  void record_failure(Call& call, Failure why, const std::exception_ptr& error);

  Model model_;
  QueueOptions options_;
  Merger merger_;
  Deployed decision_;
  std::shared_ptr<Sequences> sequences_;
  std::shared_ptr<Statistics> statistics_;
};

}  // namespace jitney::batching
