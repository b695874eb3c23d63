#include "runtime/serving/servables/runners/assembly.h"

#include "runtime/serving/servables/runners/ensemble.h"
#include "runtime/serving/servables/runners/python_runner.h"
#include "runtime/serving/servables/runners/sequence_control.h"

namespace jitney::serving {
namespace {

Deployed batching_of(const Servable& served, const Blueprint& blueprint,
                     const QueueOptions& queue) {
  if (served.endpoint) return served.endpoint->decision();
  if (!blueprint.instances) return {true, "each step joins the batches of its own model"};
  if (queue.batching == Batching::always && queue.max_batch_size > 1) {
    return {true, "its Python code gets the requests that wait, as one list"};
  }
  return {false, "its Python code gets one request at a time"};
}

// The server's own inputs need no check.
Signature with_sequence_inputs(Signature signature, const SequenceInputs& inputs) {
  for (const SequenceInputs::Control& control : inputs.controls) {
    signature.inputs.push_back({control.name, control.is_text ? "List[str]" : "Tensor", {}, {}});
  }
  for (const SequenceInputs::State& state : inputs.states) {
    signature.inputs.push_back({state.input, "Tensor", {}, {}});
  }
  return signature;
}

}  // namespace

void attach_runner(Servable& served, const Blueprint& blueprint, const QueueOptions& queue,
                   const Servable* before, Dispatcher& dispatcher) {
  const bool continues = before != nullptr && before->version == served.version;
  const Runner::Description description{served.name,
                                        blueprint.platform,
                                        blueprint.signature,
                                        queue,
                                        batching_of(served, blueprint, queue),
                                        served.endpoint ? served.endpoint->statistics()
                                        : continues     ? before->statistics()
                                                        : std::make_shared<Statistics>()};
  const Runner* predecessor = before != nullptr ? before->runner.get() : nullptr;
  const auto adopt = [&](std::shared_ptr<Runner> runner) {
    dispatcher.adopt(runner);
    served.runner = std::move(runner);
  };
  if (blueprint.instances) {
    Runner::Description own = description;
    if (blueprint.sequences)
      own.signature = with_sequence_inputs(own.signature, *blueprint.sequences);
    adopt(std::make_shared<PythonRunner>(std::move(own), blueprint, served.has_batch_axis,
                                         dispatcher));
  } else if (!served.endpoint) {
    adopt(std::make_shared<Ensemble>(description, blueprint, served.has_batch_axis, dispatcher,
                                     dynamic_cast<const Ensemble*>(predecessor)));
  }
  if (!blueprint.sequences) return;
  const auto inner = std::make_shared<Servable>();
  inner->name = served.name;
  inner->version = served.version;
  inner->endpoint = served.endpoint;
  inner->runner = served.runner;
  inner->has_batch_axis = served.has_batch_axis;
  adopt(std::make_shared<SequenceControl>(description, *blueprint.sequences, inner,
                                          blueprint.instances ? blueprint.instances->count() : 0,
                                          dispatcher,
                                          dynamic_cast<const SequenceControl*>(predecessor)));
}

}  // namespace jitney::serving
