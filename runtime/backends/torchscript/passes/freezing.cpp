#include "runtime/backends/torchscript/passes/nodes.h"
#include "runtime/backends/torchscript/passes/passes.h"
#include "runtime/common/values.h"

namespace jitney::torchscript {
namespace {

using Object = c10::intrusive_ptr<c10::ivalue::Object>;

bool have_same_tensors(const c10::IValue& a, const c10::IValue& b) {
  return std::ranges::equal(tensors_in(a), tensors_in(b), &at::Tensor::is_same);
}

}  // namespace

int inline_attributes(Graph& graph, const torch::jit::Module& module, const Attributes& state) {
  // Each module beside its copy, which has other tensors wherever a write would show.
  std::unordered_map<const Value*, std::pair<Object, Object>> modules{
      {graph.inputs()[0], {module._ivalue(), copy_state(module, state).toObject()}}};
  int count = 0;
  for (Node* node : nodes_of(graph, /*subgraphs=*/false)) {
    if (node->kind() != c10::prim::GetAttr || !modules.contains(node->input())) continue;
    const auto [owner, copy] = modules.at(node->input());
    const std::string& name = node->s(c10::attr::name);
    if (state.contains({owner->type().get(), name})) continue;
    const c10::IValue value = owner->getAttr(name);
    if (value.isModule()) {
      modules.emplace(node->output(), std::pair{value.toObject(), copy->getAttr(name).toObject()});
    } else if (!holds_objects(node->output()->type()) &&
               have_same_tensors(value, copy->getAttr(name))) {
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

void remove_idle_dropout(Graph& graph) {
  for (Node* node : nodes_of(graph, /*subgraphs=*/false)) {
    if (is(node, {"dropout", "dropout_", "feature_dropout", "feature_dropout_"}) &&
        number_of(node->input(2)) == 0) {
      node->output()->replaceAllUsesWith(node->input(0));
      node->destroy();
    }
  }
}

}  // namespace jitney::torchscript
