// Runs one method's graph, and keeps its caller's memory and the model's apart.
#pragma once

#include "runtime/backends/torchscript/effects.h"

namespace jitney::torchscript {

// torch's optimiser stays off, since it changes answers: it shares a tensor between calls where a
// write reaches it through a hidden alias, and it casts inside autocast blocks.
class Callable {
 public:
  // Adds the guards (guards.h) to the graph, which must not change afterwards.
  Callable(const std::string& name, const std::shared_ptr<torch::jit::Graph>& graph,
           MethodEffects effects, c10::Device device);

  // A failure's message holds only its cause.
  [[nodiscard]] c10::IValue run(const c10::IValue& self, std::vector<c10::IValue> arguments) const;

  [[nodiscard]] const MethodEffects& effects() const { return effects_; }
  [[nodiscard]] c10::Device device() const { return device_; }
  [[nodiscard]] torch::jit::Graph& graph() const { return *function_->graph(); }

 private:
  [[nodiscard]] at::Tensor own_input(const at::Tensor& tensor) const;
  [[nodiscard]] at::Tensor own_result(at::Tensor tensor) const;

  std::unique_ptr<torch::jit::GraphFunction> function_;
  MethodEffects effects_;
  c10::Device device_;
};

}  // namespace jitney::torchscript
