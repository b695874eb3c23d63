#include "runtime/serving/servables/runners/sequence_control.h"

#include <ATen/ops/full_like.h>

#include <charconv>
#include <set>

#include "runtime/common/text.h"
#include "runtime/common/text_arrays.h"
#include "runtime/serving/servables/runners/accounting.h"
#include "runtime/serving/servables/runners/arrays.h"

namespace jitney::serving {
namespace {

using Control = SequenceInputs::Control;

c10::IValue control_value(const Control& control, const CallOptions& call) {
  if (control.kind != Control::Kind::id) {
    const bool is_on = control.kind == Control::Kind::start ? call.sequence_start
                       : control.kind == Control::Kind::end ? call.sequence_end
                                                            : true;
    return is_on ? control.on : control.off;
  }
  const std::string id = call.sequence.value_or("");
  if (control.is_text) return nest_text({id}, control.on.sizes());
  uint64_t number = 0;
  const auto [end, error] = std::from_chars(id.data(), id.data() + id.size(), number);
  if (error != std::errc() || end != id.data() + id.size()) {
    fail<InputError>("the model takes sequence_id as a number, and this one is '", id, "'");
  }
  // As in Triton, a narrower type gets the low bits.
  return at::full_like(control.on, static_cast<int64_t>(number), at::kLong)
      .to(control.on.scalar_type());
}

// Whether the model has refused a step, which leaves its sequence as it was.
bool leaves_state_whole(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const InputError&) {
    return true;
  } catch (const ModelError&) {
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

// What a sequence keeps of the version that it began on.
struct SequenceControl::Version {
  SequenceInputs inputs;
  Dispatcher::Model model;
  size_t instances;
  std::chrono::microseconds max_idle;
};

struct SequenceControl::Open {
  std::shared_ptr<const Version> version;
  std::shared_ptr<Seat> seat = nullptr;
  size_t seat_number = 0;
  std::vector<at::Tensor> state = {};
  std::optional<Clock::time_point> idle_since = std::nullopt;  // Unset while a step runs.
};

// The open sequences of all versions of a model.
struct SequenceControl::Table {
  Turns turns;
  std::mutex mutex;
  std::map<std::string, std::shared_ptr<Open>> open;
};

struct SequenceControl::Step {
  Call call;
  std::string id;
  Clock::time_point arrived = Clock::now();
  std::shared_ptr<Open> sequence = nullptr;
};

SequenceControl::SequenceControl(Description given, SequenceInputs inputs, Dispatcher::Model model,
                                 size_t instances, Dispatcher& dispatcher,
                                 const SequenceControl* predecessor)
    : Runner(std::move(given)),
      version_(std::make_shared<Version>(Version{std::move(inputs), std::move(model), instances,
                                                 description.queue.sequence_idle})),
      table_(predecessor != nullptr ? predecessor->table_ : std::make_shared<Table>()),
      dispatcher_(dispatcher) {}

bool SequenceControl::is_ready() const { return version_->model->is_ready(); }

size_t SequenceControl::open_sequences() const {
  const std::scoped_lock lock(table_->mutex);
  return std::ranges::count_if(table_->open, [&](const auto& entry) {
    return entry.second->version->model->version == version_->model->version;
  });
}

void SequenceControl::submit(Call& call) {
  if (!call.options.sequence) {
    fail<InputError>("this model takes only sequences; give the request a sequence_id, and the ",
                     "first one sequence_start");
  }
  if (in_flight_ >= description.queue.max_requests) {
    fail<Overloaded>("the queue is full; try again shortly");
  }
  ++in_flight_;
  std::string id = *call.options.sequence;
  const auto step = std::make_shared<Step>(Step{std::move(call), std::move(id)});
  table_->turns.enter(step->id, [this, step] { begin(step); });
}

void SequenceControl::begin(const std::shared_ptr<Step>& step) {
  try {
    const std::scoped_lock lock(table_->mutex);
    const bool is_new = step->call.options.sequence_start && !table_->open.contains(step->id);
    if ((is_new && !backlog_.empty()) || !find_sequence(*step)) return backlog_.push_back(step);
  } catch (const Error&) {
    return refuse(*step, std::current_exception());
  }
  run(step);
}

bool SequenceControl::find_sequence(Step& step) {
  auto& open = table_->open;
  if (!step.call.options.sequence_start) {
    const auto found = open.find(step.id);
    if (found == open.end() || (step.call.names_version && found->second->version->model->version !=
                                                               version_->model->version)) {
      fail<InputError>("the sequence '", step.id, "' has not begun",
                       step.call.names_version ? " on this version" : "",
                       ", has ended, lost a step, or was idle for over ",
                       std::chrono::duration<double>(version_->max_idle).count(),
                       " s; begin it with sequence_start");
    }
    step.sequence = found->second;
    step.sequence->idle_since.reset();
    return true;
  }
  open.erase(step.id);
  if (open.size() >= description.queue.max_sequences) {
    fail<Overloaded>(open.size(), " sequences are open, which is the limit; end one, or raise ",
                     "--max-sequences");
  }
  const auto sequence = std::make_shared<Open>(Open{version_});
  if (const size_t instances = version_->instances; instances > 0) {
    std::set<size_t> taken;
    for (const auto& [id, other] : open) {
      if (other->version == version_) taken.insert(other->seat_number);
    }
    size_t& number = sequence->seat_number;
    while (taken.contains(number)) ++number;
    if (number / instances >= version_->inputs.seats) return false;
    sequence->seat = std::make_shared<Seat>(Seat{number % instances});
    if (version_->inputs.has_fixed_slots) sequence->seat->slot = number / instances;
  }
  for (const auto& state : version_->inputs.states) sequence->state.push_back(state.initial);
  open[step.id] = step.sequence = sequence;
  return true;
}

void SequenceControl::run(const std::shared_ptr<Step>& step) {
  const Open& sequence = *step->sequence;
  const SequenceInputs& inputs = sequence.version->inputs;
  const Call& given = step->call;
  Call call{.inputs = std::move(step->call.inputs),
            .options = given.options,
            .outputs = given.outputs,
            .id = given.id,
            .parameters = given.parameters,
            .depth = given.depth + 1,
            .seat = sequence.seat,
            .done = [this, step](Outcome outcome) { end(*step, std::move(outcome)); }};
  try {
    for (const Control& control : inputs.controls) {
      call.inputs.push_back({control.name, control_value(control, call.options)});
    }
  } catch (const std::exception&) {
    return call.done({.error = std::current_exception()});
  }
  for (size_t i = 0; i < inputs.states.size(); ++i) {
    call.inputs.push_back({inputs.states[i].input, sequence.state[i]});
    const std::string& output = inputs.states[i].output;
    if (!call.outputs.empty() && std::ranges::count(call.outputs, output) == 0) {
      call.outputs.push_back(output);
    }
  }
  const Dispatcher::Model model = sequence.version->model;  // The step may end inside submit().
  dispatcher_.submit(model, std::move(call));
}

void SequenceControl::end(Step& step, Outcome outcome) {
  const std::shared_ptr<Open> sequence = std::move(step.sequence);
  const auto& states = sequence->version->inputs.states;
  for (size_t i = 0; i < states.size() && !outcome.error; ++i) {
    const auto next = std::ranges::find(outcome.outputs, states[i].output, &NamedValue::name);
    if (next == outcome.outputs.end() || !next->value.isTensor()) {
      outcome.error = std::make_exception_ptr(
          Error(c10::str("the model gave no tensor '", states[i].output, "' for its state")));
    } else {
      sequence->state[i] = next->value.toTensor().clone();  // A view would keep its whole batch.
    }
  }
  std::erase_if(outcome.outputs, [&](const NamedValue& output) {
    return find_spec(description.signature.outputs, output.name) == nullptr;
  });
  outcome.version = std::stoll(sequence->version->model->version);
  const CallOptions& options = step.call.options;
  const bool closes =
      options.sequence_end ||
      (outcome.error && (options.sequence_start || !leaves_state_whole(outcome.error)));
  {
    const std::scoped_lock lock(table_->mutex);
    sequence->idle_since = Clock::now();
    if (closes) table_->open.erase(step.id);
  }
  --in_flight_;
  const auto done = std::exchange(step.call.done, nullptr);  // It keeps this object alive.
  done(std::move(outcome));
  if (closes) admit_waiting(false);
  table_->turns.leave(step.id);
}

void SequenceControl::refuse(Step& step, const std::exception_ptr& error) {
  description.statistics->update(
      [&](Counts& counts) { counts.fail(failure_of(error), Clock::now() - step.arrived); });
  --in_flight_;
  const auto done = std::exchange(step.call.done, nullptr);
  done({.error = error});
  table_->turns.leave(step.id);
}

void SequenceControl::admit_waiting(bool gives_up) {
  while (true) {
    std::shared_ptr<Step> step;
    std::exception_ptr error;
    {
      const std::scoped_lock lock(table_->mutex);
      if (backlog_.empty()) return;
      step = backlog_.front();
      const std::function<bool()>& abandoned = step->call.options.abandoned;
      const auto waited =
          std::chrono::floor<std::chrono::microseconds>(Clock::now() - step->arrived);
      try {
        if (gives_up || waited > description.queue.timeout || (abandoned && abandoned())) {
          fail<Overloaded>("other sequences held every slot of the model; end one, or raise the ",
                           "count in instance_group");
        }
        if (!find_sequence(*step)) return;
      } catch (const Error&) {
        error = std::current_exception();
      }
      backlog_.pop_front();
    }
    error ? refuse(*step, error) : run(step);
  }
}

void SequenceControl::tick(bool gives_up) {
  {
    const auto now = Clock::now();
    const std::scoped_lock lock(table_->mutex);
    std::erase_if(table_->open, [&](const auto& entry) {
      const Open& sequence = *entry.second;
      return sequence.idle_since && std::chrono::floor<std::chrono::microseconds>(
                                        now - *sequence.idle_since) > sequence.version->max_idle;
    });
  }
  admit_waiting(gives_up);
}

}  // namespace jitney::serving
