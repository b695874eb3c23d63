#include "jitney/model.h"
#include "runtime/common/step_recorder.h"

namespace jitney {
namespace {

template <class F>
std::vector<PlanStep> record_steps(const Model& model, const F& call) {
  call(model.clone());  // Compiles the plan and warms the caches.
  const Model copy = model.clone();
  StepRecorder recorder;
  call(copy);
  return std::move(recorder.steps);
}

}  // namespace

std::vector<PlanStep> Model::explain(const std::vector<c10::IValue>& arguments,
                                     const NamedValues& keywords) const {
  return record_steps(*this, [&](const Model& model) { model.call(arguments, keywords); });
}

std::vector<PlanStep> Model::explain_flat(const NamedValues& inputs) const {
  return record_steps(*this, [&](const Model& model) { model.infer(inputs); });
}

}  // namespace jitney
