#include "python/bindings/blueprints.h"

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include "python/bindings/specs.h"
#include "runtime/serving/servables/runners/instances.h"

namespace jitney::python {
namespace {

using serving::SequenceInputs;

template <class T>
void read_field(const py::handle& object, const char* name, T& field) {
  field = py::cast<T>(py::object(object.attr(name)));
}

// A copy, which can be freed without the GIL.
at::Tensor own_tensor(const py::handle& object, const char* name) {
  return object.attr(name).cast<at::Tensor>().clone();
}

SequenceInputs sequence_inputs_from(const py::handle& given) {
  SequenceInputs inputs;
  const py::tuple kinds = py::make_tuple("START", "END", "READY", "CORRID");
  for (const py::handle control : given.attr("controls")) {
    const auto kind = kinds.attr("index")(control.attr("kind")).cast<int>();
    inputs.controls.push_back({control.attr("name").cast<std::string>(),
                               static_cast<SequenceInputs::Control::Kind>(kind),
                               own_tensor(control, "off"), own_tensor(control, "on"),
                               control.attr("is_text").cast<bool>()});
  }
  for (const py::handle state : given.attr("states")) {
    inputs.states.push_back({state.attr("input").cast<std::string>(),
                             state.attr("output").cast<std::string>(),
                             own_tensor(state, "initial")});
  }
  read_field(given, "seats", inputs.seats);
  read_field(given, "has_fixed_slots", inputs.has_fixed_slots);
  return inputs;
}

}  // namespace

serving::Blueprint blueprint_from(const py::handle& given) {
  serving::Blueprint blueprint;
  read_field(given, "platform", blueprint.platform);
  blueprint.signature = signature_from(given.attr("signature"));
  for (const py::handle entry : given.attr("steps")) {
    serving::EnsembleStep& step = blueprint.steps.emplace_back();
    read_field(entry, "model", step.model);
    read_field(entry, "version", step.version);
    read_field(entry, "inputs", step.inputs);
    read_field(entry, "outputs", step.outputs);
  }
  if (!given.attr("instances").is_none()) read_field(given, "instances", blueprint.instances);
  if (const py::object model = given.attr("model"); !model.is_none()) {
    blueprint.model = model.attr("_handle").cast<Model>();
  }
  if (const py::object sequences = given.attr("sequences"); !sequences.is_none()) {
    blueprint.sequences = sequence_inputs_from(sequences);
  }
  read_field(given, "ragged", blueprint.ragged);
  read_field(given, "archive", blueprint.archive);
  return blueprint;
}

serving::Launch launch_from(const py::handle& given) {
  serving::Launch launch{};
  read_field(given, "model", launch.model);
  read_field(given, "command", launch.command);
  read_field(given, "environment", launch.environment);
  read_field(given, "setups", launch.setups);
  read_field(given, "start_timeout", launch.start_timeout);
  launch.scratch = given.attr("scratch").cast<std::string>();
  return launch;
}

}  // namespace jitney::python
