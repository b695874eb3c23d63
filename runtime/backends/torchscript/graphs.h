// Walks a module's graphs, and specializes them for eval mode and for a device.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <algorithm>
#include <map>

#include "jitney/ops.h"

namespace jitney::torchscript {

inline bool holds_tensors(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::TensorType ||
         std::ranges::any_of(type->containedTypes(), holds_tensors);
}

// Objects may hold tensors too.
inline bool holds_objects(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::ClassType || type->kind() == c10::TypeKind::AnyType ||
         std::ranges::any_of(type->containedTypes(), holds_objects);
}

// The graph's nodes in order, including inner blocks and, with `subgraphs`, forked graphs.
std::vector<torch::jit::Node*> nodes_of(torch::jit::Graph& graph, bool subgraphs = true);

std::vector<c10::IValue> constants_of(torch::jit::Graph& graph);

// Inlines the callees as they were saved. torch's own inliner would optimise them first.
JITNEY_API void inline_calls(torch::jit::Graph& graph);

// Calls `edit` on each node of each function that came with the module.
void edit_nodes(const torch::jit::Module& module,
                const std::function<void(torch::jit::Node*)>& edit);

// Makes a node put its result on `device`, even if tracing or the source fixed another device. A
// device that is only compared or printed is left alone.
void follow_device(torch::jit::Node* node, c10::Device device);

// Whether the node draws from torch's random generator.
bool draws_random_numbers(torch::jit::Node* node);

// Whether this is a norm that updates its running statistics, which its schema does not say.
bool updates_running_statistics(torch::jit::Node* node);

// Copies of graphs for analysis: inlined, and without what only training runs.
class EvalGraphs {
 public:
  torch::jit::Graph& of(torch::jit::Graph& original);

  // These cover all the graphs that of() has returned.
  [[nodiscard]] std::vector<c10::IValue> constants() const;
  [[nodiscard]] std::vector<std::string> operators() const;
  [[nodiscard]] std::vector<std::string> training_warnings() const;

 private:
  std::map<const torch::jit::Graph*, std::shared_ptr<torch::jit::Graph>> graphs_;
};

}  // namespace jitney::torchscript
