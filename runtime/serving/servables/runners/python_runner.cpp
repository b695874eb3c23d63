#include "runtime/serving/servables/runners/python_runner.h"

#include "runtime/common/text.h"
#include "runtime/serving/servables/runners/accounting.h"
#include "runtime/serving/servables/runners/arrays.h"
#include "runtime/serving/servables/runners/conversation.h"

namespace jitney::serving {
namespace {

constexpr std::chrono::microseconds kLongestPythonWait = std::chrono::years(1);

struct PythonJob : Job {
  Call call;
  // Requests share a batch only if this is equal: each input's place in the signature, and its
  // sizes after the first.
  std::vector<int64_t> form;
  Outcome outcome;
};

PythonJob& python_job(Job& job) { return static_cast<PythonJob&>(job); }

std::exception_ptr error_of_drop(Dropped why, const QueueOptions& options) {
  if (why == Dropped::overran) {
    return std::make_exception_ptr(TimedOut(c10::str(
        "the model did not finish within ",
        std::chrono::duration<double>(options.run_timeout).count(),
        " s, and its Python process was restarted; check the inputs, or raise --run-timeout")));
  }
  return std::make_exception_ptr(Overloaded(
      why == Dropped::expired     ? "the request's timeout passed while it waited"
      : why == Dropped::abandoned ? "the request was cancelled"
                                  : "the server is shutting down; send the request elsewhere"));
}

}  // namespace

class PythonRunner::Queue : public JobQueue {
 public:
  Queue(const Description& description, Instances& instances, std::optional<size_t> instance,
        Dispatcher& dispatcher)
      : JobQueue(description.queue.max_requests, description.queue.max_batch_size),
        description_(description),
        instances_(instances),
        instance_(instance),
        dispatcher_(dispatcher) {}

  [[nodiscard]] bool fit_together(const Job& first, const Job& other) const override {
    return static_cast<const PythonJob&>(first).form == static_cast<const PythonJob&>(other).form;
  }

  void run(Batch batch, int /*threads*/, Watchdog& watchdog) override {
    try {
      Clock::time_point deadline;
      for (const auto& job : batch) {
        deadline = std::max(deadline, job->is_delayable ? Clock::time_point::max() : job->deadline);
      }
      const Instances::Lease lease = instances_.acquire(instance_, deadline);
      execute(lease, batch, watchdog);
      instances_.release(lease);
    } catch (const Overloaded&) {
      for (const auto& job : batch) python_job(*job).outcome = {.error = std::current_exception()};
    }
    {
      const Dispatcher::Gathering next_steps;
      for (const auto& job : batch) deliver(python_job(*job));
    }
    dispatcher_.flush();
  }

  void drop(Job& job, Dropped why) override {
    python_job(job).outcome = {.error = error_of_drop(why, description_.queue)};
    deliver(python_job(job));
  }

 private:
  // Sets the outcome of every job.
  void execute(const Instances::Lease& lease, Batch batch, Watchdog& watchdog) {
    std::vector<PythonJob*> jobs;
    int64_t rows = 0;
    for (const auto& job : batch) {
      // Killing the process for a client that has gone would cost the others a whole reload.
      job->abandoned = nullptr;
      const std::shared_ptr<Seat>& seat = python_job(*job).call.seat;
      if (seat && seat->generation == 0) seat->generation = lease.generation;
      if (seat && seat->generation != lease.generation) {
        python_job(*job).outcome.error = std::make_exception_ptr(
            InputError("the sequence's state was lost when the model's Python process ended; begin "
                       "it with sequence_start"));
        continue;
      }
      jobs.push_back(&python_job(*job));
      rows += job->rows;
    }
    if (jobs.empty()) return;
    const auto started = Clock::now();
    std::exception_ptr failure;
    {
      const std::stop_callback on_stop(
          watchdog.begin(batch, std::min(description_.queue.run_timeout, kLongestPythonWait)),
          [&] { lease.process.kill(); });
      try {
        exchange(lease.process, jobs);
      } catch (const std::exception&) {
        failure = std::current_exception();
        lease.process.kill();
      }
    }
    if (const auto why = watchdog.end(); why && failure) {
      failure = error_of_drop(*why, description_.queue);
    }
    for (PythonJob* job : jobs) {
      if (failure) job->outcome = {.error = failure};
      job->outcome.started = started;
      job->outcome.batch_rows = rows;
    }
    if (failure) return;
    description_.statistics->update(
        [&](Counts& counts) { count_execution(counts, rows, Clock::now() - started); });
  }

  // A request is [inputs, id, parameters, wanted outputs, slot].
  void exchange(Process& process, const std::vector<PythonJob*>& jobs) {
    Conversation talk{process, dispatcher_};
    json::array requests;
    requests.reserve(jobs.size());
    for (PythonJob* job : jobs) {
      Call& call = job->call;
      json::array& request = requests.emplace_back(json::array()).get_array();
      request.reserve(5);
      request.emplace_back(process.write_arrays(std::exchange(call.inputs, {})));
      request.emplace_back(call.id);
      request.emplace_back(call.parameters);
      request.emplace_back(json::value_from(call.outputs));
      request.emplace_back(nullptr);
      if (call.seat && call.seat->slot) request.back() = call.seat->slot.value_or(0);
      talk.calls.push_back(&call);
    }
    json::array order{"execute", nullptr};
    order[1] = std::move(requests);
    const json::value answer = talk.hold(json::value(std::move(order)));
    for (size_t i = 0; i < jobs.size(); ++i) {
      jobs[i]->outcome = read_outcome(process, answer.at("responses").at(i).as_object());
    }
    if (answer.as_object().contains("is_out_of_memory")) process.kill();
  }

  void deliver(PythonJob& job) const {
    description_.statistics->update([&](Counts& counts) {
      count_request(counts, job.outcome, job.rows, job.arrived, Clock::now());
    });
    std::exchange(job.call.done, nullptr)(std::move(job.outcome));
  }

  const Description& description_;
  Instances& instances_;
  std::optional<size_t> instance_;
  Dispatcher& dispatcher_;
};

PythonRunner::PythonRunner(Description given, const Blueprint& blueprint, bool has_batch_axis,
                           Dispatcher& dispatcher)
    : Runner(std::move(given)),
      instances_(blueprint.instances),
      ragged_(blueprint.ragged),
      has_batch_axis_(has_batch_axis) {
  const bool pins = blueprint.sequences.has_value();
  const int workers = pins ? 1 : static_cast<int>(instances_->count());
  for (size_t i = 0; i < (pins ? instances_->count() : 1); ++i) {
    lanes_.push_back({std::make_shared<Queue>(description, *instances_,
                                              pins ? std::optional(i) : std::nullopt, dispatcher),
                      std::make_unique<Scheduler>(Scheduler::Options{workers, workers, false})});
  }
}

void PythonRunner::submit(Call& call) {
  const Lane& lane = lanes_[call.seat ? call.seat->instance : 0];
  const QueueOptions& options = description.queue;
  auto own = std::make_unique<PythonJob>();
  PythonJob& pending = *own;
  const std::vector<ValueSpec>& specs = description.signature.inputs;
  for (size_t i = 0; i < specs.size() && has_batch_axis_; ++i) {
    const auto input = std::ranges::find(call.inputs, specs[i].name, &NamedValue::name);
    if (input == call.inputs.end()) continue;
    const std::vector<int64_t> shape = shape_of_array(input->value);
    pending.rows = std::max<int64_t>(shape.at(0), 1);
    pending.form.push_back(static_cast<int64_t>(i));
    if (std::ranges::count(ragged_, input->name) > 0) continue;
    pending.form.insert(pending.form.end(), shape.begin() + 1, shape.end());
  }
  pending.queue = lane.queue;
  pending.mergeable = description.batching.batches;
  pending.priority = call.options.priority.value_or(UINT64_MAX);
  if (!options.allow_timeout_override) call.options.timeout.reset();
  pending.deadline = pending.arrived +
                     std::min(call.options.timeout.value_or(options.timeout), kLongestPythonWait);
  pending.is_delayable = options.delay_on_timeout;
  pending.abandoned = call.options.abandoned;
  pending.call = std::move(call);
  std::unique_ptr<Job> job = std::move(own);
  const Scheduler::Admission admission = lane.scheduler->submit(job);
  if (admission == Scheduler::Admission::queued) return lane.scheduler->flush();
  call = std::move(pending.call);
  if (admission == Scheduler::Admission::full)
    throw Overloaded("the queue is full; try again shortly");
  std::rethrow_exception(error_of_drop(Dropped::stopping, options));
}

void PythonRunner::tick(bool gives_up) {
  if (!gives_up) return;
  for (const Lane& lane : lanes_) lane.scheduler->give_up_at(Clock::now());
}

void PythonRunner::stop() {
  for (const Lane& lane : lanes_) lane.scheduler->stop();
  instances_->stop();
}

bool PythonRunner::is_ready() const { return instances_->is_ready(); }

size_t PythonRunner::waiting() const {
  size_t count = 0;
  for (const Lane& lane : lanes_) count += lane.queue->waiting();
  return count;
}

}  // namespace jitney::serving
