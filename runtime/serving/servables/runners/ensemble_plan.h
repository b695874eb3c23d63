// An ensemble's data flow, with its tensors numbered.
#pragma once

#include "runtime/serving/servables/runners/blueprint.h"
#include "runtime/serving/servables/runners/dispatcher.h"

namespace jitney::serving {

struct EnsemblePlan {
  struct Port {
    std::string name;  // The step model's own.
    size_t tensor;
  };
  struct Step {
    std::string model;
    std::optional<int64_t> version;
    std::vector<Port> inputs = {}, outputs = {};
  };
  struct Tensor {
    std::string name;
    std::optional<size_t> producer = std::nullopt;  // Unset for an input of the ensemble.
    std::vector<size_t> consumers = {};             // A step is listed once for each use.
    bool is_output = false;
  };

  // Checks the data flow, and then each step against the model that is served for it. Throws Error.
  EnsemblePlan(const std::string& name, const Blueprint& blueprint, const Dispatcher& dispatcher);

  // As in "step 2 (model 'resnet')".
  [[nodiscard]] std::string label(size_t step) const;
  // Which steps those outputs depend on.
  [[nodiscard]] std::vector<bool> steps_for(const std::vector<std::string>& wanted) const;
  // The number of tensors, if none has that name.
  [[nodiscard]] size_t find(std::string_view name) const;

  std::vector<Step> steps;
  std::vector<Tensor> tensors;

 private:
  void connect(const Blueprint& blueprint);
  void check_for_circles() const;
  void check_members(const Signature& signature, const Dispatcher& dispatcher) const;
};

}  // namespace jitney::serving
