#include "runtime/serving/servables/runners/ensemble_plan.h"

#include "runtime/common/text.h"
#include "runtime/serving/servables/runners/arrays.h"

namespace jitney::serving {
namespace {

// Whether a value of one spec may fit the other, if only with a leading dimension more or less.
bool may_agree(const ValueSpec& a, const ValueSpec& b) {
  if (a.is_text() != b.is_text() || (a.dtype && b.dtype && a.dtype != b.dtype)) return false;
  if (!a.shape || !b.shape || a.shape->empty() || b.shape->empty()) return true;
  std::span<const Dim> longer = *a.shape, shorter = *b.shape;
  if (longer.size() < shorter.size()) std::swap(longer, shorter);
  if (longer.size() == shorter.size() + 1 && longer.front().size.value_or(1) == 1) {
    longer = longer.subspan(1);
  }
  return std::ranges::equal(longer, shorter, [](const Dim& x, const Dim& y) {
    return !x.size || !y.size || x.size == y.size;
  });
}

// Without a signature, a file lists only what its method's types tell.
bool is_known(const std::vector<ValueSpec>& specs) {
  return std::ranges::all_of(
      specs, [](const ValueSpec& spec) { return spec.shape || spec.type == "Tensor"; });
}

}  // namespace

EnsemblePlan::EnsemblePlan(const std::string& name, const Blueprint& blueprint,
                           const Dispatcher& dispatcher) {
  connect(blueprint);
  check_for_circles();
  if (std::ranges::count(steps, name, &Step::model) > 0) fail<Error>("it is one of its own steps");
  check_members(blueprint.signature, dispatcher);
}

std::string EnsemblePlan::label(size_t step) const {
  return c10::str("step ", step + 1, " (model '", steps[step].model, "')");
}

size_t EnsemblePlan::find(std::string_view name) const {
  return std::ranges::find(tensors, name, &Tensor::name) - tensors.begin();
}

void EnsemblePlan::connect(const Blueprint& blueprint) {
  for (const ValueSpec& input : blueprint.signature.inputs) tensors.push_back({input.name});
  for (const EnsembleStep& given : blueprint.steps) {
    Step& step = steps.emplace_back(Step{given.model, given.version});
    for (const auto& [own, shared] : given.outputs) {
      if (const size_t other = find(shared); other < tensors.size()) {
        const std::optional<size_t> producer = tensors[other].producer;
        fail<Error>("'", shared, "' comes from both ", label(steps.size() - 1), " and ",
                    producer ? label(*producer) : "the ensemble's inputs", "; rename one");
      }
      step.outputs.push_back({own, tensors.size()});
      tensors.push_back({shared, steps.size() - 1});
    }
  }
  for (size_t i = 0; i < steps.size(); ++i) {
    for (const auto& [own, shared] : blueprint.steps[i].inputs) {
      const size_t tensor = find(shared);
      if (tensor == tensors.size()) {
        fail<Error>(label(i), " takes '", shared,
                    "', which is neither an input of the ensemble nor ",
                    "an output of a step; in input_map, the key is the model's own name");
      }
      steps[i].inputs.push_back({own, tensor});
      tensors[tensor].consumers.push_back(i);
    }
  }
  for (const ValueSpec& output : blueprint.signature.outputs) {
    const size_t tensor = find(output.name);
    if (tensor == tensors.size() || !tensors[tensor].producer) {
      fail<Error>("no step gives the output '", output.name, "'; add it to an output_map");
    }
    tensors[tensor].is_output = true;
  }
}

void EnsemblePlan::check_for_circles() const {
  std::vector<bool> can_run(steps.size());
  const auto exists = [&](const Port& port) {
    const std::optional<size_t> producer = tensors[port.tensor].producer;
    return !producer || can_run[*producer];
  };
  for (bool has_changed = true; std::exchange(has_changed, false);) {
    for (size_t i = 0; i < steps.size(); ++i) {
      if (can_run[i] || !std::ranges::all_of(steps[i].inputs, exists)) continue;
      has_changed = true;
      can_run[i] = true;
    }
  }
  if (const auto stuck = std::ranges::find(can_run, false); stuck != can_run.end()) {
    fail<Error>(label(stuck - can_run.begin()), " can never run, since the steps form a circle");
  }
}

void EnsemblePlan::check_members(const Signature& signature, const Dispatcher& dispatcher) const {
  // What each tensor was first declared as, and by whom.
  std::vector<std::optional<std::pair<ValueSpec, std::string>>> declared(tensors.size());
  const auto declare = [&](size_t tensor, const ValueSpec& spec, const std::string& by) {
    auto& first = declared[tensor];
    if (first && !may_agree(first->first, spec)) {
      fail<Error>("'", tensors[tensor].name, "' is ", to_string(first->first), " for ",
                  first->second, ", and ", to_string(spec), " for ", by);
    }
    if (!first || !first->first.shape) first.emplace(spec, by);
  };
  for (const auto* side : {&signature.inputs, &signature.outputs}) {
    for (const ValueSpec& spec : *side) declare(find(spec.name), spec, "the ensemble");
  }
  for (size_t i = 0; i < steps.size(); ++i) {
    Dispatcher::Model member;
    try {
      member = dispatcher.find(steps[i].model, steps[i].version);
    } catch (const ModelError& error) {
      fail<Error>("step ", i + 1, " cannot run: ", error.what());
    }
    if (!member) continue;  // It has made room for another, and will be loaded again on demand.
    const auto check = [&](const std::vector<Port>& ports, const std::vector<ValueSpec>& specs,
                           const char* side) {
      for (const Port& port : ports) {
        const ValueSpec* spec = find_spec(specs, port.name);
        if (spec != nullptr) declare(port.tensor, *spec, label(i));
        if (spec != nullptr || !is_known(specs)) continue;
        fail<Error>(label(i), " has no ", side, " '", port.name, "'; it has: ", join_names(specs));
      }
    };
    const Signature& own = member->signature();
    check(steps[i].inputs, own.inputs, "input");
    check(steps[i].outputs, own.outputs, "output");
    for (const ValueSpec& spec : own.inputs) {
      if (spec.optional || !is_known(own.inputs)) continue;
      if (std::ranges::count(steps[i].inputs, spec.name, &Port::name) > 0) continue;
      fail<Error>(label(i), " needs the input '", spec.name, "'; add it to the input_map");
    }
  }
}

std::vector<bool> EnsemblePlan::steps_for(const std::vector<std::string>& wanted) const {
  std::vector<bool> needed(steps.size());
  std::vector<size_t> open;
  open.reserve(tensors.size());
  for (const std::string& name : wanted) open.push_back(find(name));
  while (!open.empty()) {
    const std::optional<size_t> producer = tensors.at(open.back()).producer;
    open.pop_back();
    if (!producer || needed[*producer]) continue;
    needed[*producer] = true;
    for (const Port& port : steps[*producer].inputs) open.push_back(port.tensor);
  }
  return needed;
}

}  // namespace jitney::serving
