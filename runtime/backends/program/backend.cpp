#include "runtime/backends/program/backend.h"

#include <algorithm>

#include "runtime/backends/program/interface.h"
#include "runtime/common/flat_names.h"
#include "runtime/common/text.h"
#include "runtime/common/values.h"

namespace jitney::program {
namespace {

c10::IValue without_gradient(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().requires_grad() ? value.toTensor().detach() : value;
}

class ProgramBackend : public Backend {
 public:
  ProgramBackend(std::unique_ptr<Program> program, std::string format)
      : program_(std::move(program)), flat_(program_->describe()), interface_(interface_of(flat_)) {
    flat_.metadata.clear();
    if (interface_.declared.example.empty()) interface_.declared.example = flat_.example;
    amend_info([&](ModelInfo& info) {
      info.format = std::move(format);
      info.methods = {interface_.schema.name()};
      info.operators = flat_.operators;
      info.warnings = flat_.warnings;
      info.weight_bytes = flat_.weight_bytes;
      info.data_branch = flat_.data_branch;
      info.optimizations = flat_.optimizations;
      info.state = flat_.state;
      for (const StateSlot& slot : interface_.state) info.state.push_back(slot.name);
    });
    if (flat_.state.empty()) return;
    interface_.state.push_back(
        {"", flat_.inputs.size(), flat_.outputs.size(), flat_.initial_state});
    flat_.inputs.emplace_back();
  }

  [[nodiscard]] const c10::FunctionSchema& schema(size_t) const override {
    return interface_.schema;
  }
  [[nodiscard]] StoredMethod declared(size_t) const override { return interface_.declared; }

  [[nodiscard]] bool ties_dimensions() const override { return flat_.ties_dimensions; }

  [[nodiscard]] NamedValues name_outputs(const c10::IValue& result) const override {
    if (!interface_.plain) return flatten_result(result);
    NamedValues named;
    for (size_t i = 0; i < flat_.outputs.size(); ++i) {
      named.push_back(
          {flat_.outputs[i].name, result.isTuple() ? result.toTupleRef().elements()[i] : result});
    }
    return named;
  }

  [[nodiscard]] std::unique_ptr<Instance> instantiate() const override {
    return std::make_unique<ProgramInstance>(*this);
  }

 private:
  class ProgramInstance : public Instance {
   public:
    explicit ProgramInstance(const ProgramBackend& backend) : backend_(backend) {
      for (const StateSlot& slot : backend.interface_.state) state_.push_back(slot.initial);
    }

    c10::IValue call(size_t, std::vector<c10::IValue> arguments) override {
      const std::vector<StateSlot>& slots = backend_.interface_.state;
      std::vector<c10::IValue> inputs = backend_.feed(arguments);
      for (size_t i = 0; i < slots.size(); ++i) inputs[slots[i].input] = state_[i];
      std::vector<c10::IValue> outputs;
      try {
        outputs = backend_.program_->run(std::move(inputs));
      } catch (const std::exception& error) {
        throw std::runtime_error(message_of(error));
      }
      for (size_t i = 0; i < slots.size(); ++i) state_[i] = outputs.at(slots[i].output);
      return backend_.interface_.result(outputs);
    }

    [[nodiscard]] std::unique_ptr<Instance> clone() const override {
      return std::make_unique<ProgramInstance>(*this);
    }

    [[nodiscard]] std::vector<c10::IValue> state() override { return state_; }
    void set_state(const std::vector<c10::IValue>& values) override { state_ = values; }

   private:
    const ProgramBackend& backend_;
    std::vector<c10::IValue> state_;  // These values are replaced, never changed in place.
  };

  // Converts the method's arguments to the program's inputs, leaving those of the state unset.
  [[nodiscard]] std::vector<c10::IValue> feed(const std::vector<c10::IValue>& arguments) const {
    if (interface_.plain) {
      std::vector<c10::IValue> inputs = arguments;
      for (c10::IValue& input : inputs) input = without_gradient(input);
      return inputs;
    }
    std::vector<c10::IValue> inputs(flat_.inputs.size());
    for (const auto& [name, value] : flatten_arguments(interface_.schema, arguments)) {
      if (const auto fixed = interface_.fixed.find(name); fixed != interface_.fixed.end()) {
        if (c10::str(value) == c10::str(fixed->second)) continue;
        fail<InputError>("input '", name, "' was fixed at ", fixed->second,
                         " when the model was exported; export it again with this value");
      }
      const auto index = interface_.inputs.find(name);
      if (index == interface_.inputs.end()) {
        if (value.isList() && value.toListRef().empty()) continue;
        fail<InputError>("input '", name, "' was absent when the model was exported; ",
                         "leave it out, or export the model again with it");
      }
      inputs[index->second] = without_gradient(to_array(value));
    }
    for (const auto& [name, index] : interface_.inputs) {
      if (inputs[index].isNone() && !flat_.inputs[index].optional) {
        fail<InputError>("input '", name, "' is missing, and the model was exported with it");
      }
    }
    return inputs;
  }

  std::unique_ptr<Program> program_;
  ProgramInfo flat_;
  Interface interface_;
};

}  // namespace

std::unique_ptr<Backend> wrap(std::unique_ptr<Program> program, std::string format) {
  return std::make_unique<ProgramBackend>(std::move(program), std::move(format));
}

}  // namespace jitney::program
