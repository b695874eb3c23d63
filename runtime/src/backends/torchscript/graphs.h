// What a module's graphs do in eval mode, and on the chosen device.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <algorithm>
#include <map>

namespace jitney::torchscript {

inline bool holds_tensors(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::TensorType ||
         std::ranges::any_of(type->containedTypes(), holds_tensors);
}

// In order, with those of inner blocks and, if asked, of the graphs that it forks.
std::vector<torch::jit::Node*> nodes_of(torch::jit::Graph& graph, bool subgraphs = true);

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
