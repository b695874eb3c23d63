#include "runtime/serving/servables/endpoint.h"

#include <algorithm>

#include "jitney/threads.h"
#include "runtime/common/text.h"
#include "runtime/common/thread_share.h"
#include "runtime/model/device_transfer.h"
#include "runtime/serving/servables/batching_check.h"

namespace jitney::serving {
namespace {

constexpr const char* kFull = "the queue is full; try again shortly";
constexpr const char* kStopping = "the server is shutting down; send the request elsewhere";
constexpr auto kLongestWait = std::chrono::hours(24 * 365);

QueuedCall& call_of(const std::unique_ptr<Job>& job) { return static_cast<QueuedCall&>(*job); }

// Rounds large batch sizes up to a power of two, so that the statistics stay bounded.
int64_t size_class(int64_t rows) {
  return rows <= 256 ? rows : static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(rows)));
}

}  // namespace

Scheduler::Options plan_workers(std::optional<int> workers, size_t max_bytes) {
  const int budget = thread_budget();
  const int count = workers.value_or(std::min(budget, std::max(2, budget / 4)));
  if (count < 1 || count > budget) {
    fail<Error>("workers is ", count, " and the thread budget is ", budget, "; use 1 to ", budget,
                " workers, or raise the budget with --threads");
  }
  return {.workers = count, .threads = budget, .lend = !workers, .max_bytes = max_bytes};
}

Endpoint::Endpoint(const Model& model, const QueueOptions& options,
                   std::shared_ptr<Sequences> sequences, std::shared_ptr<Statistics> statistics)
    : JobQueue(options.max_requests, options.max_batch_size),
      model_(model),
      options_(options),
      merger_(model.signature()),
      decision_(warm_up_and_check_batching(model, options)),
      sequences_(std::move(sequences)),
      statistics_(std::move(statistics)) {}

void Endpoint::check_room() const {
  if (full()) throw Overloaded(kFull);
}

void Endpoint::submit(Scheduler& scheduler, std::unique_ptr<QueuedCall>& call,
                      CallOptions options) {
  const std::optional<int64_t> rows = merger_.rows_of(call->inputs);
  call->queue = shared_from_this();
  call->rows = decision_.batches ? rows.value_or(1) : 1;
  call->mergeable = decision_.batches && rows;
  call->priority = options.priority.value_or(UINT64_MAX);
  call->deadline = Clock::now() + std::min<std::chrono::microseconds>(
                                      options.timeout.value_or(options_.timeout), kLongestWait);
  call->abandoned = std::move(options.abandoned);
  const auto admit = [&](std::shared_ptr<Sequence> sequence) {
    call->strand = call->sequence = std::move(sequence);
    std::unique_ptr<Job> job = std::move(call);
    const Scheduler::Admission admission = scheduler.submit(job);
    if (admission == Scheduler::Admission::queued) return;
    call.reset(static_cast<QueuedCall*>(job.release()));
    throw Overloaded(admission == Scheduler::Admission::full ? kFull : kStopping);
  };
  if (!options.sequence || !model_.stateful()) return admit(nullptr);
  sequences_->enter(options, model_, options_, admit);
}

bool Endpoint::fit_together(const Job& first, const Job& other) const {
  return merger_.fit_together(static_cast<const QueuedCall&>(first).inputs,
                              static_cast<const QueuedCall&>(other).inputs);
}

void Endpoint::run(Batch batch, int threads) {
  ThreadShare::cap_this_thread(threads);
  DeviceTransfer::make_this_thread_a_worker();
  answer(batch);
  for (const auto& job : batch) call_of(job).deliver();
}

void Endpoint::answer(Batch batch) {
  QueuedCall& first = call_of(batch.front());
  const bool merged = batch.size() > 1;
  const auto start = Clock::now();
  auto ready = start;
  int64_t rows = 0;
  std::optional<Model> model;
  c10::IValue result;
  try {
    std::vector<const NamedValues*> requests;
    for (const auto& job : batch) {
      requests.push_back(&call_of(job).inputs);
      rows += job->rows;
    }
    NamedValues inputs = merged ? merger_.merge(requests) : std::move(first.inputs);
    model = first.sequence ? first.sequence->stream() : model_.stream();
    ready = Clock::now();
    result = model->call_flat(std::move(inputs));
    if (merged && !splits_into(result, rows)) throw Error("the result does not split");
  } catch (const std::exception&) {
    if (!merged) return record_failure(first, Failure::backend, std::current_exception());
    // Bisecting the batch finds the request at fault, so that only that request fails.
    answer(batch.first(batch.size() / 2));
    answer(batch.subspan(batch.size() / 2));
    return;
  }

  const auto computed = Clock::now();
  std::vector<const Job*> answered;
  int64_t at = 0;
  for (const auto& job : batch) {
    try {
      call_of(job).succeed(*model, merged ? take_rows(result, at, job->rows) : result, merged);
      answered.push_back(job.get());
    } catch (const std::exception&) {
      record_failure(call_of(job), Failure::other, std::current_exception());
    }
    at += job->rows;
  }
  const auto end = Clock::now();
  if (first.sequence) first.sequence->last_used = end;
  statistics_->update([&](Counts& counts) {
    const auto add_to = [&](Phases& phases) {
      phases.input.add(ready - start);
      phases.infer.add(computed - ready);
      phases.output.add(end - computed);
    };
    add_to(counts.batches[size_class(rows)]);
    ++counts.executions;
    counts.last = std::chrono::system_clock::now();
    for (const Job* job : answered) {
      add_to(counts.phases);
      counts.rows += job->rows;
      counts.queue.add(start - job->arrived);
      counts.success.add(end - job->arrived);
      const double seconds = std::chrono::duration<double>(end - job->arrived).count();
      ++counts
            .latencies[std::ranges::lower_bound(kLatencyBounds, seconds) - kLatencyBounds.begin()];
    }
  });
}

void Endpoint::drop(Job& job, Dropped why) {
  auto& call = static_cast<QueuedCall&>(job);
  const char* message = why == Dropped::expired     ? "the request's timeout passed while it waited"
                        : why == Dropped::abandoned ? "the request was cancelled while it waited"
                                                    : kStopping;
  record_failure(call, why == Dropped::abandoned ? Failure::canceled : Failure::rejected,
                 std::make_exception_ptr(Overloaded(message)));
  call.deliver();
}

void Endpoint::record_failure(QueuedCall& call, Failure why, const std::exception_ptr& error) {
  if (call.sequence) call.sequence->last_used = Clock::now();
  statistics_->update([&](Counts& counts) { counts.fail(why, Clock::now() - call.arrived); });
  call.fail(error);
}

}  // namespace jitney::serving
