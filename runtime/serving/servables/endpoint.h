// Queues one model's requests, runs them in batches, and records their statistics.
#pragma once

#include "jitney/model.h"
#include "jitney/serving_options.h"
#include "runtime/serving/scheduling/merging.h"
#include "runtime/serving/scheduling/scheduler.h"
#include "runtime/serving/scheduling/sequences.h"
#include "runtime/serving/scheduling/statistics.h"
#include "runtime/serving/servables/batching_check.h"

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
  std::vector<Tokens> texts;  // For a model that takes text, these replace the inputs.
  std::shared_ptr<Sequence> sequence;
  bool names_version = false;
  bool has_batch_axis = true;  // If not, the statistics count it as one row.
  // When it entered the queue, and when the model's call began and ended. A batch that failed and
  // was tried again in halves counts as one long call.
  std::optional<Clock::time_point> queued, started, computed;
  int64_t batch_rows = 0;
};

// As for OpenAI's embeddings. It bounds the time that one request spends in the tokenizer.
constexpr size_t kMaxTexts = 2048;
// Throws InputError if there are more.
void check_text_count(size_t count);

// Throws Error unless the workers fit the thread budget.
Scheduler::Options plan_workers(std::optional<int> workers, int spares = 0);

class Endpoint : public JobQueue, public std::enable_shared_from_this<Endpoint> {
 public:
  // What a service adds to a model's own options.
  struct Context {
    int64_t version = 1;
    // A batch's inputs and results stay below this, once one call has shown their size.
    size_t max_batch_bytes = SIZE_MAX;
    // Pass those of the endpoint that this one replaces to continue them.
    std::shared_ptr<Sequences> sequences = std::make_shared<Sequences>();
    std::shared_ptr<Statistics> statistics = std::make_shared<Statistics>();
  };

  // Warms the model up. Throws Error.
  Endpoint(const Model& model, const QueueOptions& options, Context context);

  // Replaces the call's inputs by tokens, if the model takes text. Throws InputError.
  void tokenize(QueuedCall& call) const;
  // Takes ownership of `call`, unless it throws Overloaded or InputError. Calls tokenize(), so text
  // should not be submitted from an I/O thread.
  void submit(Scheduler& scheduler, std::unique_ptr<QueuedCall>& call, CallOptions options);
  // Throws Overloaded if the queue is full, so that a request can be refused before it is decoded.
  void check_room() const;

  [[nodiscard]] const Model& model() const { return model_; }
  [[nodiscard]] int64_t version() const { return context_.version; }
  [[nodiscard]] const QueueOptions& options() const { return options_; }
  [[nodiscard]] const Deployed& decision() const { return plan_.decision; }
  [[nodiscard]] const std::shared_ptr<Sequences>& sequences() const { return context_.sequences; }
  [[nodiscard]] const std::shared_ptr<Statistics>& statistics() const {
    return context_.statistics;
  }
  // The dtypes and shapes of the first call that succeeded, if there was one. None of its data.
  [[nodiscard]] std::optional<Signature> first_call() const;

 private:
  // One call of the model, on one request or on several that were merged.
  struct Execution {
    Clock::time_point start = Clock::now(), merged = start, computed = start;
    int64_t rows = 0, length = 0;
    std::optional<Model> model = std::nullopt;
    c10::IValue result = {};
  };

  [[nodiscard]] bool fit_together(const Job& first, const Job& other) const override;
  void run(Batch batch, int threads, Watchdog& watchdog) override;
  void drop(Job& job, Dropped why) override;
  void answer(Batch batch, Watchdog& watchdog);
  Execution execute(Batch batch, std::stop_token stop);
  c10::IValue call_with_tensors(Batch batch, Execution& execution, size_t& input_bytes);
  void distribute(Batch batch, const Execution& execution);
  [[nodiscard]] const Padding* padding_for(const Job& job) const;
  void record_drop(QueuedCall& call, Dropped why);
  void record_failure(QueuedCall& call, Failure why, const std::exception_ptr& error);

  Model model_;
  QueueOptions options_;
  Context context_;
  Merger merger_;
  BatchingPlan plan_;
  std::once_flag records_first_call_;
  std::atomic<bool> has_first_call_ = false;
  Signature first_call_;
};

}  // namespace jitney::serving
