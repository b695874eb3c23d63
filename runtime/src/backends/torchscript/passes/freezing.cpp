#include <torch/csrc/jit/passes/constant_propagation.h>
#include <torch/csrc/jit/passes/dead_code_elimination.h>
#include <torch/csrc/jit/passes/lower_tuples.h>

#include "backends/torchscript/graphs.h"
#include "backends/torchscript/passes/nodes.h"
#include "backends/torchscript/passes/passes.h"
#include "values.h"

namespace jitney::torchscript {
namespace {

using Object = c10::intrusive_ptr<c10::ivalue::Object>;

bool holds_objects(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::ClassType || type->kind() == c10::TypeKind::AnyType ||
         std::ranges::any_of(type->containedTypes(), holds_objects);
}

std::vector<const void*> tensors_in(const c10::IValue& value) {
  std::vector<const void*> tensors;
  map_tensors(value, [&](const at::Tensor& tensor) {
    tensors.push_back(tensor.unsafeGetTensorImpl());
    return tensor;
  });
  return tensors;
}

int inline_attributes(Graph& graph, const torch::jit::Module& module, const Attributes& written) {
  // Each module beside its copy, which has other tensors wherever a write would show.
  std::unordered_map<const Value*, std::pair<Object, Object>> modules{
      {graph.inputs()[0], {module._ivalue(), copy_state(module, written).toObject()}}};
  int count = 0;
  for (Node* node : nodes_of(graph, /*subgraphs=*/false)) {
    if (node->kind() != c10::prim::GetAttr || !modules.contains(node->input())) continue;
    const auto [owner, copy] = modules.at(node->input());
    const std::string& name = node->s(c10::attr::name);
    if (written.contains({owner->type().get(), name})) continue;
    const c10::IValue value = owner->getAttr(name);
    if (value.isModule()) {
      modules.emplace(node->output(), std::pair{value.toObject(), copy->getAttr(name).toObject()});
    } else if (!holds_objects(node->output()->type()) &&
               tensors_in(value) == tensors_in(copy->getAttr(name))) {
      const torch::jit::WithInsertPoint before(node);
      const auto detached = map_tensors(value, [](const at::Tensor& t) { return t.detach(); });
      if (const auto constant = torch::jit::tryInsertConstant(graph, detached)) {
        node->output()->replaceAllUsesWith(*constant);
        ++count;
      }
    }
  }
  return count;
}

}  // namespace

int freeze(std::shared_ptr<Graph>& graph, const torch::jit::Module& module,
           const Attributes& written) {
  const int count = inline_attributes(*graph, module, written);
  // A foreign operator may be random, or write where its schema does not say.
  if (std::ranges::any_of(nodes_of(*graph), is_foreign)) {
    torch::jit::ConstantPropagationImmutableTypes(graph);
  } else {
    torch::jit::ConstantPropagation(graph, /*ignore_custom_classes=*/true);
  }
  for (Node* node : nodes_of(*graph, /*subgraphs=*/false)) {
    if (is(node, {"dropout", "dropout_", "feature_dropout", "feature_dropout_"}) &&
        number_of(node->input(2)) == 0) {
      node->output()->replaceAllUsesWith(node->input(0));
      node->destroy();
    }
  }
  torch::jit::LowerSimpleTuples(graph);
  torch::jit::EliminateDeadCode(graph);
  return count;
}

}  // namespace jitney::torchscript
