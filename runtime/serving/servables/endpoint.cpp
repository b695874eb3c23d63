#include "runtime/serving/servables/endpoint.h"

#include <algorithm>

#include "jitney/threads.h"
#include "runtime/common/interruption.h"
#include "runtime/common/text.h"
#include "runtime/common/thread_share.h"
#include "runtime/model/device_transfer.h"
#include "runtime/model/text_input.h"

namespace jitney::serving {
namespace {

constexpr const char* kFull = "the queue is full; try again shortly";
constexpr const char* kStopping = "the server is shutting down; send the request elsewhere";
constexpr std::chrono::microseconds kLongestWait = std::chrono::years(1);

QueuedCall& call_of(const std::unique_ptr<Job>& job) { return static_cast<QueuedCall&>(*job); }

// Rounds large batch sizes up to a power of two, so that the statistics stay bounded.
int64_t size_class(int64_t rows) {
  return rows <= 256 ? rows : static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(rows)));
}

size_t tensor_bytes(const c10::IValue& value) {
  size_t bytes = 0;
  value.visit([&](const c10::IValue& part) {
    if (part.isTensor() && part.toTensor().has_storage()) bytes += part.toTensor().nbytes();
    return false;
  });
  return bytes;
}

Signature signature_of(const NamedValues& inputs) {
  Signature signature;
  for (const auto& [name, value] : inputs) {
    ValueSpec& spec = signature.inputs.emplace_back();
    spec.name = name;
    if (!value.isTensor() || !value.toTensor().defined() || value.toTensor().is_nested()) continue;
    spec.dtype = value.toTensor().scalar_type();
    spec.shape.emplace();
    for (const int64_t size : value.toTensor().sizes()) spec.shape->push_back({size, ""});
  }
  return signature;
}

std::exception_ptr error_for(Dropped why, const QueueOptions& options) {
  switch (why) {
    case Dropped::expired:
      return std::make_exception_ptr(Overloaded("the request's timeout passed while it waited"));
    case Dropped::overran:
      return std::make_exception_ptr(
          TimedOut(c10::str("the model did not finish within ",
                            std::chrono::duration<double>(options.run_timeout).count(),
                            " s, and was stopped; check the inputs, or raise --run-timeout")));
    case Dropped::abandoned:
      return std::make_exception_ptr(Overloaded("the request was cancelled"));
    case Dropped::broken_strand:
      return std::make_exception_ptr(
          InputError("an earlier step of the sequence did not finish, so its state is lost; begin "
                     "it with sequence_start"));
    default:
      return std::make_exception_ptr(Overloaded(kStopping));
  }
}

}  // namespace

void check_text_count(size_t count) {
  if (count <= kMaxTexts) return;
  fail<InputError>("the request has ", count, " texts, and the limit is ", kMaxTexts,
                   "; send them in several requests");
}

Scheduler::Options plan_workers(std::optional<int> workers, int spares) {
  const int budget = thread_budget();
  const int count = workers.value_or(std::min(budget, std::max(2, budget / 4)));
  if (count < 1 || count > budget) {
    fail<Error>("workers is ", count, " and the thread budget is ", budget, "; use 1 to ", budget,
                " workers, or raise the budget with --threads");
  }
  return {.workers = count, .threads = budget, .lend = !workers, .spares = spares};
}

Endpoint::Endpoint(const Model& model, const QueueOptions& options, Context context)
    : JobQueue(options.max_requests,
               context.max_batch_bytes == SIZE_MAX ? options.max_batch_size : 1),
      model_(model),
      options_(options),
      context_(std::move(context)),
      merger_(model),
      plan_(warm_up_and_check_batching(model, options)) {
  if (plan_.padding) set_max_padding(plan_.padding->call_cost);
}

void Endpoint::check_room() const {
  if (full()) throw Overloaded(kFull);
}

std::optional<Signature> Endpoint::first_call() const {
  return has_first_call_ ? std::optional(first_call_) : std::nullopt;
}

void Endpoint::tokenize(QueuedCall& call) const {
  const TextInput* text = model_.text_input();
  if (text == nullptr || !call.texts.empty()) return;
  const std::vector<c10::IValue> arguments = model_.arguments_of(std::exchange(call.inputs, {}));
  const Texts given = TextInput::texts_in(arguments);
  check_text_count(std::max(given.texts.size(), given.pairs.size()));
  call.texts = text->encode(given);
}

void Endpoint::submit(Scheduler& scheduler, std::unique_ptr<QueuedCall>& call,
                      CallOptions options) {
  tokenize(*call);
  const std::optional<int64_t> rows =
      call->texts.empty() ? merger_.rows_of(call->inputs) : std::ssize(call->texts);
  call->queue = shared_from_this();
  call->mergeable = plan_.decision.batches && rows;
  if (call->mergeable && plan_.padding) {
    call->length = plan_.padding->length_of(call->inputs).value_or(0);
    for (const Tokens& text : call->texts)
      call->length = std::max<int64_t>(call->length, std::ssize(text));
  }
  const bool counts_rows = call->has_batch_axis && merger_.has_free_rows();
  call->rows = call->mergeable || counts_rows ? rows.value_or(1) : 1;
  call->priority = options.priority.value_or(UINT64_MAX);
  if (!options_.allow_timeout_override) options.timeout.reset();
  call->deadline = call->queued.emplace(Clock::now()) +
                   std::min(options.timeout.value_or(options_.timeout), kLongestWait);
  call->is_delayable = options_.delay_on_timeout;
  call->abandoned = std::move(options.abandoned);
  const auto admit = [&](std::shared_ptr<Sequence> sequence) {
    if (sequence && options.sequence_start) sequence->layout = plan_.state;
    // After a reload, a sequence goes on with the weights that it began on.
    if (sequence ? !plan_.state || sequence->layout != plan_.state : model_.stateful()) {
      call->mergeable = false;
    }
    call->strand = call->sequence = std::move(sequence);
    std::unique_ptr<Job> job = std::move(call);
    const Scheduler::Admission admission = scheduler.submit(job);
    if (admission == Scheduler::Admission::queued) return;
    call.reset(static_cast<QueuedCall*>(job.release()));
    throw Overloaded(admission == Scheduler::Admission::full ? kFull : kStopping);
  };
  if (!options.sequence) return admit(nullptr);
  sequences()->enter(options, {model_, options_, context_.version, call->names_version}, admit);
}

bool Endpoint::fit_together(const Job& first, const Job& other) const {
  const auto& a = static_cast<const QueuedCall&>(first);
  const auto& b = static_cast<const QueuedCall&>(other);
  if (a.sequence && (a.sequence->form.empty() || a.sequence->form != b.sequence->form ||
                     a.sequence->rows != a.rows || b.sequence->rows != b.rows)) {
    return false;
  }
  return padding_for(a) == padding_for(b) &&
         merger_.fit_together(a.inputs, b.inputs, padding_for(a));
}

const Padding* Endpoint::padding_for(const Job& job) const {
  return plan_.padding && job.length > 0 ? &*plan_.padding : nullptr;
}

void Endpoint::run(Batch batch, int threads, Watchdog& watchdog) {
  ThreadShare::cap_this_thread(threads);
  DeviceTransfer::make_this_thread_a_worker();
  answer(batch, watchdog);
  for (const auto& job : batch) call_of(job).deliver();
}

void Endpoint::answer(Batch batch, Watchdog& watchdog) {
  Execution execution;
  std::exception_ptr failure;
  bool may_have_lost_state = false;
  try {
    execution = execute(batch, watchdog.begin(batch, std::min(options_.run_timeout, kLongestWait)));
  } catch (const std::exception& error) {
    failure = std::current_exception();
    may_have_lost_state = dynamic_cast<const InputError*>(&error) == nullptr;
  }
  const std::optional<Dropped> stopped = watchdog.end();
  if (!failure) return distribute(batch, execution);
  if (batch.size() > 1 && stopped.value_or(Dropped::overran) == Dropped::overran) {
    // Bisecting the batch finds the request at fault, so that only that request fails.
    answer(batch.first(batch.size() / 2), watchdog);
    answer(batch.subspan(batch.size() / 2), watchdog);
    return;
  }
  for (const auto& job : batch) {
    if (job->strand && may_have_lost_state) job->strand->is_broken = true;
    stopped ? record_drop(call_of(job), *stopped)
            : record_failure(call_of(job), Failure::backend, failure);
  }
}

Endpoint::Execution Endpoint::execute(Batch batch, std::stop_token stop) {
  const StopScope scope(std::move(stop));
  QueuedCall& first = call_of(batch.front());
  Execution execution;
  std::vector<const Tokens*> texts;
  for (const auto& job : batch) {
    execution.rows += job->rows;
    execution.length = std::max(execution.length, job->length);
    for (const Tokens& text : call_of(job).texts) texts.push_back(&text);
  }
  for (const auto& job : batch) {
    if (!call_of(job).started) call_of(job).started = execution.start;
    call_of(job).batch_rows = execution.rows;
    if (call_of(job).sequence) call_of(job).sequence->form.clear();
  }
  execution.model = first.sequence ? first.sequence->stream() : model_.stream();
  size_t bytes = 0;
  execution.result =
      texts.empty() ? call_with_tensors(batch, execution, bytes) : model_.text_input()->run(texts);
  execution.computed = Clock::now();
  if (batch.size() > 1 && !splits_into(execution.result, execution.rows)) {
    throw Error("the result does not split");
  }

  for (const auto& job : batch) {
    Sequence* sequence = call_of(job).sequence.get();
    if (sequence == nullptr || !job->mergeable) continue;
    sequence->form = plan_.state->form_of(sequence->model, job->rows);
    sequence->rows = job->rows;
  }
  if (first.mergeable) {
    const size_t row_bytes = (bytes + tensor_bytes(execution.result)) / execution.rows + 1;
    set_max_rows(static_cast<int64_t>(
        std::clamp<size_t>(context_.max_batch_bytes / row_bytes, 1, options_.max_batch_size)));
  }
  return execution;
}

c10::IValue Endpoint::call_with_tensors(Batch batch, Execution& execution, size_t& input_bytes) {
  QueuedCall& first = call_of(batch.front());
  std::vector<const NamedValues*> requests;
  std::vector<const Model*> streams;
  std::vector<int64_t> rows;
  requests.reserve(batch.size());
  for (const auto& job : batch) {
    requests.push_back(&call_of(job).inputs);
    if (!first.sequence) continue;
    streams.push_back(&call_of(job).sequence->model);
    rows.push_back(job->rows);
  }
  NamedValues inputs = batch.size() > 1
                           ? merger_.merge(requests, padding_for(first), execution.length)
                           : std::move(first.inputs);
  const Signature called_with = has_first_call_ ? Signature() : signature_of(inputs);
  for (const NamedValue& input : inputs) input_bytes += tensor_bytes(input.value);
  execution.merged = Clock::now();
  c10::IValue result = streams.size() > 1
                           ? plan_.state->step(streams, rows, std::move(inputs))
                           // NOLINTNEXTLINE(bugprone-unchecked-optional-access): execute() set it.
                           : execution.model->call_flat(std::move(inputs));
  std::call_once(records_first_call_, [&] { first_call_ = called_with, has_first_call_ = true; });
  return result;
}

void Endpoint::distribute(Batch batch, const Execution& execution) {
  const bool is_merged = batch.size() > 1;
  std::vector<const Job*> answered;
  int64_t at = 0;
  for (const auto& job : batch) {
    try {
      call_of(job).inputs.clear();
      call_of(job).computed = execution.computed;
      c10::IValue own = is_merged ? take_rows(execution.result, at, job->rows) : execution.result;
      if (job->length < execution.length) own = padding_for(*job)->trimmed(own, job->length);
      // NOLINTNEXTLINE(bugprone-unchecked-optional-access): execute() has set it.
      call_of(job).succeed(*execution.model, std::move(own), is_merged);
      answered.push_back(job.get());
    } catch (const std::exception&) {
      // The state has moved on, so a client that sent this step again would get a wrong answer.
      if (job->strand) job->strand->is_broken = true;
      record_failure(call_of(job), Failure::other, std::current_exception());
    }
    at += job->rows;
  }
  const auto end = Clock::now();
  for (const auto& job : batch) {
    if (const auto& sequence = call_of(job).sequence) sequence->last_used = end;
  }
  statistics()->update([&](Counts& counts) {
    const auto add_to = [&](Phases& phases) {
      phases.input.add(execution.merged - execution.start);
      phases.infer.add(execution.computed - execution.merged);
      phases.output.add(end - execution.computed);
    };
    add_to(counts.batches[size_class(execution.rows)]);
    ++counts.executions;
    counts.last = std::chrono::system_clock::now();
    for (const Job* job : answered) {
      add_to(counts.phases);
      counts.rows += job->rows;
      counts.queue.add(execution.start - job->arrived);
      counts.success.add(end - job->arrived);
      const double seconds = std::chrono::duration<double>(end - job->arrived).count();
      ++counts
            .latencies[std::ranges::lower_bound(kLatencyBounds, seconds) - kLatencyBounds.begin()];
    }
  });
}

void Endpoint::drop(Job& job, Dropped why) {
  auto& call = static_cast<QueuedCall&>(job);
  record_drop(call, why);
  call.deliver();
}

void Endpoint::record_drop(QueuedCall& call, Dropped why) {
  const Failure kind = why == Dropped::abandoned ? Failure::canceled
                       : why == Dropped::overran ? Failure::backend
                                                 : Failure::rejected;
  record_failure(call, kind, error_for(why, options_));
}

void Endpoint::record_failure(QueuedCall& call, Failure why, const std::exception_ptr& error) {
  if (call.sequence) call.sequence->last_used = Clock::now();
  statistics()->update([&](Counts& counts) { counts.fail(why, Clock::now() - call.arrived); });
  call.fail(error);
}

}  // namespace jitney::serving
