#include "runtime/backends/torchscript/graphs.h"

#include <torch/csrc/jit/passes/inliner.h>

#include <set>

#include "runtime/backends/torchscript/folding.h"
#include "runtime/common/text.h"

namespace jitney::torchscript {
namespace {

using torch::jit::Node;
namespace aten = c10::aten;
namespace attr = c10::attr;
namespace prim = c10::prim;

void collect_nodes(torch::jit::Block* block, bool subgraphs, std::vector<Node*>& nodes) {
  for (Node* node : block->nodes()) {
    nodes.push_back(node);
    for (torch::jit::Block* inner : node->blocks()) collect_nodes(inner, subgraphs, nodes);
    if (subgraphs && node->hasAttribute(attr::Subgraph)) {
      collect_nodes(node->g(attr::Subgraph)->block(), subgraphs, nodes);
    }
  }
}

void replace_with_constant(Node* node, const c10::IValue& value) {
  const torch::jit::WithInsertPoint before(node);
  node->output()->replaceAllUsesWith(node->owningGraph()->insertConstant(value));
}

torch::jit::Value* argument_of(Node* node, const char* name) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  const auto index = schema == nullptr ? std::nullopt : schema->argumentIndexWithName(name);
  return index ? node->input(*index) : nullptr;
}

// Known to be false, zero or None, or not an argument of this operator.
bool is_switched_off(Node* node, const char* name) {
  torch::jit::Value* argument = argument_of(node, name);
  if (argument == nullptr || argument->mustBeNone()) return true;
  const auto value = torch::jit::toIValue(argument);
  return value && value->isScalar() && value->toScalar().toDouble() == 0;
}

bool is_switched_on(Node* node, const char* name) {
  return !is_switched_off(node, name) && argument_of(node, name)->node()->kind() == prim::Constant;
}

bool drops_at_random(Node* node) {
  if (!node->kind().is_aten()) return false;
  if (node->kind() == aten::scaled_dot_product_attention) return is_switched_on(node, "dropout_p");
  return is_switched_on(node, "train") &&
         !(is_switched_off(node, "p") && is_switched_off(node, "dropout"));
}

void prepare_for_analysis(torch::jit::Graph& graph) {
  inline_calls(graph);
  // A subgraph's nodes go when it is replaced by its copy.
  for (Node* node : nodes_of(graph, /*subgraphs=*/false)) {
    if (node->kind() == prim::GetAttr && node->s(attr::name) == "training" &&
        node->input()->type()->is_module()) {
      replace_with_constant(node, false);
    }
    if (node->hasAttribute(attr::Subgraph)) {
      node->g_(attr::Subgraph, node->g(attr::Subgraph)->copy());
      prepare_for_analysis(*node->g(attr::Subgraph));
    }
  }
  fold_constants(graph, has_immutable_type);
}

}  // namespace

std::vector<Node*> nodes_of(torch::jit::Graph& graph, bool subgraphs) {
  std::vector<Node*> nodes;
  collect_nodes(graph.block(), subgraphs, nodes);
  return nodes;
}

std::vector<c10::IValue> constants_of(torch::jit::Graph& graph) {
  std::vector<c10::IValue> values;
  for (Node* node : nodes_of(graph)) {
    if (node->kind() != prim::Constant) continue;
    if (auto value = torch::jit::toIValue(node->output())) values.push_back(std::move(*value));
  }
  return values;
}

void inline_calls(torch::jit::Graph& graph) {
  for (bool found = true; std::exchange(found, false);) {
    for (Node* node : nodes_of(graph, /*subgraphs=*/false)) {
      torch::jit::GraphFunction* callee = torch::jit::tryToGraphFunction(node);
      if (callee == nullptr) continue;
      if (node->kind() == prim::CallFunction) node->removeInput(0);
      torch::jit::inlineCallTo(node, callee, /*inline_optimized_graph=*/false);
      found = true;
    }
  }
}

void edit_nodes(const torch::jit::Module& module, const std::function<void(Node*)>& edit) {
  for (torch::jit::Function* function : module._ivalue()->compilation_unit()->get_functions()) {
    if (!function->isGraphFunction()) continue;
    for (Node* node : nodes_of(*torch::jit::toGraphFunction(*function).graph())) edit(node);
    torch::jit::toGraphFunction(*function).clear_optimized_graphs();
  }
}

void follow_device(Node* node, c10::Device device) {
  if (node->kind() == c10::Symbol::aten("cuda") && !device.is_cuda()) {
    node->output()->replaceAllUsesWith(node->input(0));
    return node->destroy();
  }
  for (size_t i = 0; i < node->inputs().size(); ++i) {
    const torch::jit::Value* input = node->input(i);
    if (input->type()->kind() != c10::TypeKind::DeviceObjType ||
        input->node()->kind() == prim::device || input != argument_of(node, "device")) {
      continue;
    }
    const torch::jit::WithInsertPoint before(node);
    node->replaceInput(i, node->owningGraph()->insertConstant(device));
  }
}

bool draws_random_numbers(Node* node) {
  if (!node->isNondeterministic()) return false;
  // These count as random for their dropout alone.
  return std::ranges::none_of(std::array{"train", "dropout_p"}, [&](const char* name) {
    return argument_of(node, name) != nullptr && !node->namedInput(name)->mustBeNone() &&
           is_switched_off(node, name);
  });
}

bool updates_running_statistics(Node* node) {
  return node->kind().is_aten() && !is_switched_off(node, "running_mean") &&
         !(is_switched_off(node, "training") && is_switched_off(node, "use_input_stats"));
}

torch::jit::Graph& EvalGraphs::of(torch::jit::Graph& original) {
  auto& graph = graphs_[&original];
  if (!graph) {
    graph = original.copy();
    prepare_for_analysis(*graph);
  }
  return *graph;
}

std::vector<c10::IValue> EvalGraphs::constants() const {
  std::vector<c10::IValue> values;
  for (const auto& [original, graph] : graphs_) {
    std::ranges::move(constants_of(*graph), std::back_inserter(values));
  }
  return values;
}

std::vector<std::string> EvalGraphs::operators() const {
  std::set<std::string> names;
  for (const auto& [original, graph] : graphs_) {
    for (Node* node : nodes_of(*graph)) {
      if (!node->kind().is_prim()) names.insert(node->kind().toQualString());
    }
  }
  return {names.begin(), names.end()};
}

std::vector<std::string> EvalGraphs::training_warnings() const {
  std::set<std::string> warnings;
  for (const auto& [original, graph] : graphs_) {
    for (Node* node : nodes_of(*graph)) {
      const bool random = drops_at_random(node);
      if (!random && !updates_running_statistics(node)) continue;
      warnings.insert(c10::str(node->kind().toQualString(),
                               " is fixed in training mode in the graph, so ",
                               random ? "answers are random" : "answers depend on the whole batch",
                               "; call eval() before tracing, and save the model again"));
    }
  }
  return {warnings.begin(), warnings.end()};
}

}  // namespace jitney::torchscript
