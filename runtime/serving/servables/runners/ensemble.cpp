#include "runtime/serving/servables/runners/ensemble.h"

#include "runtime/common/text.h"
#include "runtime/serving/servables/runners/accounting.h"
#include "runtime/serving/servables/runners/arrays.h"

namespace jitney::serving {
namespace {

constexpr int kSkippedStep = -1;

// The same kind of error, and so the same status, with `prefix` before its message.
std::exception_ptr with_prefix(const std::string& prefix, const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const ModelError& own) {
    return std::make_exception_ptr(ModelError(own.status, prefix + own.what()));
  } catch (const InputError& input) {
    return std::make_exception_ptr(InputError(prefix + input.what()));
  } catch (const Overloaded& overloaded) {
    return std::make_exception_ptr(Overloaded(prefix + overloaded.what()));
  } catch (const TimedOut& late) {
    return std::make_exception_ptr(TimedOut(prefix + late.what()));
  } catch (const std::exception& other) {
    return std::make_exception_ptr(Error(prefix + message_of(other)));
  }
}

}  // namespace

// One request on its way through the steps.
struct Ensemble::Run {
  struct Value {
    c10::IValue array;  // None for an optional input that was left out, and after its last use.
    size_t uses = 0;
  };

  Call call;
  Clock::time_point arrived = Clock::now();
  int64_t rows = 1;
  std::mutex mutex;  // Guards the rest, once a step has started.
  c10::SmallVector<Value, 8> values;
  c10::SmallVector<int, 8> missing;  // For each step, how many of its inputs do not exist yet.
  size_t running = 0;
  std::exception_ptr error;
};

Ensemble::Ensemble(Description given, const Blueprint& blueprint, bool has_batch_axis,
                   Dispatcher& dispatcher, const Ensemble* predecessor)
    : Runner(std::move(given)),
      plan_(description.name, blueprint, dispatcher),
      has_batch_axis_(has_batch_axis),
      dispatcher_(dispatcher),
      turns_(predecessor != nullptr ? predecessor->turns_ : std::make_shared<Turns>()) {}

bool Ensemble::is_ready() const {
  // Reloading may have made two ensembles into steps of each other.
  thread_local std::vector<const Ensemble*> asking;
  if (std::ranges::count(asking, this) > 0) return false;
  asking.push_back(this);
  const bool all = std::ranges::all_of(plan_.steps, [&](const EnsemblePlan::Step& step) {
    return dispatcher_.is_ready(step.model, step.version);
  });
  asking.pop_back();
  return all;
}

void Ensemble::submit(Call& call) {
  const std::vector<ValueSpec>& outputs = description.signature.outputs;
  for (const std::string& name : call.outputs) {
    if (find_spec(outputs, name) != nullptr) continue;
    fail<InputError>("there is no output '", name, "'; the outputs are: ", join_names(outputs));
  }
  if (in_flight_ >= description.queue.max_requests) {
    fail<Overloaded>("the queue is full; try again shortly");
  }
  ++in_flight_;
  const auto run = std::make_shared<Run>();
  run->call = std::move(call);
  if (!run->call.options.sequence) return begin(run);
  turns_->enter(*run->call.options.sequence, [this, run] { begin(run); });
}

void Ensemble::begin(const std::shared_ptr<Run>& run) {
  Call& call = run->call;
  if (has_batch_axis_ && !call.inputs.empty()) run->rows = shape_of_array(call.inputs[0].value)[0];
  run->values.resize(plan_.tensors.size());
  for (NamedValue& input : call.inputs) {
    run->values[plan_.find(input.name)].array = std::move(input.value);
  }
  const bool wants_all =
      call.outputs.empty() || call.outputs.size() == description.signature.outputs.size();
  const std::vector<bool> needed = wants_all ? std::vector<bool>() : plan_.steps_for(call.outputs);
  Ready ready;
  for (size_t i = 0; i < plan_.steps.size(); ++i) {
    int& missing = run->missing.emplace_back(wants_all || needed[i] ? 0 : kSkippedStep);
    if (missing == kSkippedStep) continue;
    for (const EnsemblePlan::Port& port : plan_.steps[i].inputs) {
      ++run->values[port.tensor].uses;
      if (plan_.tensors[port.tensor].producer) ++missing;
    }
    if (missing == 0) ready.push_back(i);
  }
  run->running = ready.size();
  for (const size_t index : ready) start_step(run, index);
}

void Ensemble::start_step(const std::shared_ptr<Run>& run, size_t index) {
  const EnsemblePlan::Step& step = plan_.steps[index];
  Call call{.options = run->call.options,
            .id = run->call.id,
            .parameters = run->call.parameters,
            .adapts_ranks = true,
            .depth = run->call.depth + 1};
  call.inputs.reserve(step.inputs.size());
  {
    const std::scoped_lock lock(run->mutex);
    for (const EnsemblePlan::Port& port : step.inputs) {
      Run::Value& value = run->values[port.tensor];
      if (!value.array.isNone()) call.inputs.push_back({port.name, value.array});
      if (--value.uses == 0 && !plan_.tensors[port.tensor].is_output) value.array = {};
    }
  }
  for (const EnsemblePlan::Port& port : step.outputs) call.outputs.push_back(port.name);
  call.done = [this, run, index](Outcome outcome) { end_step(run, index, std::move(outcome)); };
  dispatcher_.submit(step.model, step.version, std::move(call));
}

void Ensemble::end_step(const std::shared_ptr<Run>& run, size_t index, Outcome outcome) {
  Ready ready;
  std::unique_lock lock(run->mutex);
  if (outcome.error && !run->error) {
    run->error = with_prefix(c10::str("in ", plan_.label(index), " of '", description.name, "': "),
                             outcome.error);
  }
  for (const EnsemblePlan::Port& port : plan_.steps[index].outputs) {
    if (run->error) break;
    const auto output = std::ranges::find(outcome.outputs, port.name, &NamedValue::name);
    if (output != outcome.outputs.end()) run->values[port.tensor].array = std::move(output->value);
    for (const size_t consumer : plan_.tensors[port.tensor].consumers) {
      int& missing = run->missing[consumer];
      if (missing == kSkippedStep) continue;
      if (--missing == 0) ready.push_back(consumer);
    }
  }
  run->running = run->running - 1 + ready.size();
  const bool is_last = run->running == 0;
  lock.unlock();
  for (const size_t next : ready) start_step(run, next);
  if (is_last) finish(*run);
}

NamedValues Ensemble::outputs_of(Run& run) const {
  NamedValues outputs;
  const std::vector<std::string>& wanted = run.call.outputs;
  for (const ValueSpec& spec : description.signature.outputs) {
    if (!wanted.empty() && std::ranges::count(wanted, spec.name) == 0) continue;
    const size_t tensor = plan_.find(spec.name);
    c10::IValue& array = run.values[tensor].array;
    if (array.isNone()) {
      fail<Error>(plan_.label(plan_.tensors[tensor].producer.value_or(0)),
                  " gave nothing for the output '", spec.name, "'");
    }
    outputs.push_back({spec.name, with_rank_of(std::move(array), spec)});
  }
  return outputs;
}

void Ensemble::finish(Run& run) {
  Outcome outcome{.error = run.error, .started = run.arrived, .batch_rows = run.rows};
  try {
    if (!outcome.error) outcome.outputs = outputs_of(run);
  } catch (const std::exception&) {
    outcome.error = std::current_exception();
  }
  const auto now = Clock::now();
  description.statistics->update([&](Counts& counts) {
    if (!outcome.error) count_execution(counts, run.rows, now - run.arrived);
    count_request(counts, outcome, run.rows, run.arrived, now);
  });
  --in_flight_;
  const auto done = std::exchange(run.call.done, nullptr);  // It keeps this object alive.
  done(std::move(outcome));
  if (run.call.options.sequence) turns_->leave(*run.call.options.sequence);
}

}  // namespace jitney::serving
