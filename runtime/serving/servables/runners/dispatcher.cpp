#include "runtime/serving/servables/runners/dispatcher.h"

#include <future>

#include "runtime/common/text.h"
#include "runtime/serving/servables/runners/accounting.h"
#include "runtime/serving/servables/runners/arrays.h"

namespace jitney::serving {
namespace {

constexpr std::chrono::milliseconds kTickInterval{20};
constexpr int kMaxCallDepth = 32;

thread_local int gatherings = 0;

// A call in the queue of a model that runs in this process.
struct EndpointCall : QueuedCall {
  explicit EndpointCall(Dispatcher::Model model) : served(std::move(model)) { served->use.begin(); }
  ~EndpointCall() override { served->use.end(); }

  void succeed(const Model& model, c10::IValue result, bool /*shared*/) override {
    outcome.outputs = model.outputs_of(result);
    for (auto& [name, value] : outcome.outputs) {
      if (value.isTensor()) continue;
      value = array_from_output(value, find_spec(model.signature().outputs, name));
    }
  }
  void fail(const std::exception_ptr& error) override { outcome = {.error = error}; }
  void deliver() override {
    outcome.started = started;
    outcome.batch_rows = batch_rows;
    const Dispatcher::Gathering by_a_worker;
    std::exchange(done, nullptr)(std::move(outcome));
  }

  Dispatcher::Model served;
  Outcome outcome;
  std::function<void(Outcome)> done;
};

}  // namespace

Dispatcher::Gathering::Gathering() { ++gatherings; }
Dispatcher::Gathering::~Gathering() { --gatherings; }

Dispatcher::Model Dispatcher::find(const std::string& name, std::optional<int64_t> version) const {
  const auto models = catalog_.read();
  const auto found = models->find(name);
  if (found == models->end()) throw ModelError(404, c10::str("there is no model '", name, "'"));
  const ModelVersions& entry = found->second;
  if (entry.versions.empty()) {
    if (entry.is_available()) return nullptr;
    throw ModelError(entry.is_loading ? 503 : 400,
                     c10::str("model '", name, "' is ",
                              entry.is_loading ? "still loading; try again shortly"
                                               : "not loaded: " + entry.problem.value_or("")));
  }
  if (!version) return entry.versions.rbegin()->second;
  const auto chosen = entry.versions.find(*version);
  if (chosen != entry.versions.end()) return chosen->second;
  throw ModelError(404, c10::str("model '", name, "' has no version ", *version));
}

bool Dispatcher::is_ready(const std::string& name, std::optional<int64_t> version) const {
  try {
    const Model model = find(name, version);
    return !model || model->is_ready();
  } catch (const ModelError&) {
    return false;
  }
}

void Dispatcher::submit(const std::string& name, std::optional<int64_t> version, Call call) {
  call.names_version = version.has_value();
  const auto after_loading = [&] {
    return [this, name, version, call](std::exception_ptr error) mutable {
      Model model;
      try {
        if (!error) model = find(name, version);
        if (!error && !model) fail<Overloaded>("model '", name, "' is not loaded yet; try again");
      } catch (const Error&) {
        error = std::current_exception();
      }
      model ? submit(model, std::move(call)) : call.done({.error = error});
    };
  };
  Model model;
  try {
    model = find(name, version);
    if (!model) return hooks.load(name, after_loading());
  } catch (const Error&) {
    return call.done({.error = std::current_exception()});
  }
  submit(model, std::move(call));
}

void Dispatcher::submit(const Model& model, Call call) {
  try {
    if (call.depth > kMaxCallDepth) {
      fail<Error>("models have called one another ", kMaxCallDepth, " deep; look for a circle");
    }
    if (stopping_ && call.depth == 0) {
      fail<Overloaded>("the server is shutting down; send the request elsewhere");
    }
    for (auto& [name, value] : call.inputs) {
      const ValueSpec* spec =
          call.adapts_ranks ? find_spec(model->signature().inputs, name) : nullptr;
      if (spec != nullptr) value = with_rank_of(std::move(value), *spec);
    }
    model->runner ? submit_to_runner(model, call) : submit_to_endpoint(model, call);
  } catch (const std::exception&) {
    const std::exception_ptr error = std::current_exception();
    model->statistics()->update([&](Counts& counts) { counts.fail(failure_of(error), {}); });
    return call.done({.error = error});
  }
  if (gatherings == 0) flush();
}

void Dispatcher::submit_to_endpoint(Model model, Call& call) {
  Endpoint& endpoint = *model->endpoint;
  for (auto& [name, value] : call.inputs) {
    const ValueSpec* spec = value.isTensor() ? nullptr : find_spec(model->signature().inputs, name);
    if (spec != nullptr) value = input_from_array(std::move(value), *spec);
  }
  auto own = std::make_unique<EndpointCall>(std::move(model));
  EndpointCall& pending = *own;
  pending.inputs = std::move(call.inputs);
  pending.names_version = call.names_version;
  pending.has_batch_axis = pending.served->has_batch_axis;
  pending.done = std::move(call.done);
  std::unique_ptr<QueuedCall> queued = std::move(own);
  try {
    endpoint.submit(scheduler_, queued, std::move(call.options));
  } catch (const std::exception&) {
    call.done = std::move(pending.done);
    throw;
  }
}

void Dispatcher::submit_to_runner(const Model& model, Call& call) {
  check_arrays(model->signature().inputs, call.inputs);
  model->use.begin();
  ++in_flight_;
  call.done = [this, model, done = std::move(call.done)](Outcome outcome) {
    model->use.end();
    done(std::move(outcome));
    --in_flight_;
  };
  model->runner->submit(call);
}

void Dispatcher::adopt(std::shared_ptr<Runner> runner) {
  const std::scoped_lock lock(mutex_);
  if (stopping_) fail<Error>("the server is shutting down");
  runners_.push_back(std::move(runner));
  if (!tender_.joinable()) tender_ = std::jthread([this] { tend(); });
}

void Dispatcher::tend() {
  // A model's finalize() may take seconds, which must not delay the others' ticks.
  std::vector<std::future<void>> endings;
  for (bool is_last = false; !is_last;) {
    std::this_thread::sleep_for(kTickInterval);
    std::vector<std::shared_ptr<Runner>> active;
    {
      const std::scoped_lock lock(mutex_);
      is_last = stopping_ && in_flight_ == 0;
      for (std::shared_ptr<Runner>& runner : std::exchange(runners_, {})) {
        if (!is_last && runner.use_count() > 1) {
          runners_.push_back(std::move(runner));
          continue;
        }
        endings.push_back(std::async(std::launch::async, [own = std::move(runner)]() mutable {
          std::exchange(own, nullptr)->stop();
        }));
      }
      active = runners_;
    }
    for (const auto& runner : active) runner->tick(gives_up());
    std::erase_if(endings, [](const std::future<void>& ending) {
      return ending.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
  }
}

void Dispatcher::give_up_at(Clock::time_point deadline) {
  const std::scoped_lock lock(mutex_);
  give_up_at_ = std::min(give_up_at_.load(), deadline);
}

void Dispatcher::stop() {
  const std::scoped_lock once(stop_mutex_);
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  tender_ = {};
}

}  // namespace jitney::serving
