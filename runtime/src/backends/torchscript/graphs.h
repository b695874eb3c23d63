// What a module's graphs do in eval mode, and on the chosen device.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <map>

namespace jitney::torchscript {

// Calls `edit` on each node of each function that came with the module.
void edit_nodes(const torch::jit::Module& module,
                const std::function<void(torch::jit::Node*)>& edit);

// Points every device that tracing or the source fixed in a graph at `device`. Call it before
// anything runs the module.
void follow_device(const torch::jit::Module& module, c10::Device device);

// Whether this is a norm that updates its running statistics, which its schema does not say.
bool updates_running_statistics(torch::jit::Node* node);

// Copies of functions' graphs for analysis: inlined, and without what only training runs.
class EvalGraphs {
 public:
  torch::jit::Graph& of(torch::jit::Function& function);

  // These describe the graphs that were asked for.
  [[nodiscard]] std::vector<c10::IValue> constants() const;
  [[nodiscard]] std::vector<std::string> operators() const;
  [[nodiscard]] std::vector<std::string> training_warnings() const;

 private:
  std::map<torch::jit::Function*, std::shared_ptr<torch::jit::Graph>> graphs_;
};

}  // namespace jitney::torchscript
