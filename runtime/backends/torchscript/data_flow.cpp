#include "runtime/backends/torchscript/data_flow.h"

#include <algorithm>
#include <set>
#include <unordered_set>

#include "runtime/backends/torchscript/graphs.h"

namespace jitney::torchscript {
namespace {

using torch::jit::Block;
using torch::jit::Node;
using torch::jit::Value;

bool reads_values(const Node& node) {
  static const std::set<std::string_view> kReaders{
      "item", "Bool", "Int", "Float", "Complex", "ScalarImplicit", "IntImplicit", "FloatImplicit",
      "tolist", "equal", "allclose", "is_nonzero", "_local_scalar_dense", "__contains__", "str",
      "_nested_tensor_from_mask_left_aligned",
      // The sizes of these operators' results depend on their inputs' elements.
      "nonzero", "nonzero_numpy", "argwhere", "masked_select", "_unique2", "unique_dim",
      "unique_consecutive", "bincount", "_pack_padded_sequence", "_nested_tensor_from_mask"};
  return kReaders.contains(node.kind().toUnqualString()) ||
         (node.kind() == c10::aten::where && node.inputs().size() == 1);
}

// Taint analysis: marks the values that depend on the inputs' elements. Tensors that are computed
// from sizes and constants alone, as is common in traces, stay unmarked.
class Flow {
 public:
  Flow(at::ArrayRef<Value*> inputs, const Attributes& state)
      : data_(inputs.begin(), inputs.end()), state_(state) {}

  // Propagates the marks through a block. True if it marked more values.
  bool spread(Block& block) {
    const size_t before = data_.size();
    for (Node* node : block.nodes()) visit(*node);
    return data_.size() > before;
  }

  std::string found;

 private:
  [[nodiscard]] bool any_data(at::ArrayRef<Value*> values) const {
    return std::ranges::any_of(values, [&](Value* value) {
      return data_.contains(value) && holds_tensors(value->type());
    });
  }

  [[nodiscard]] bool reads_state(const Node& node) const {
    return node.kind() == c10::prim::GetAttr &&
           state_.contains(
               {node.input()->type()->castRaw<c10::ClassType>(), node.s(c10::attr::name)});
  }

  void visit(Node& node) {
    bool data = any_data(node.inputs()) || reads_state(node);
    if (data && found.empty() && reads_values(node)) found = node.kind().toQualString();
    for (Block* inner : node.blocks()) {
      if (data || any_data(inner->outputs()))
        data_.insert(inner->inputs().begin(), inner->inputs().end());
      spread(*inner);
      data = data || any_data(inner->outputs());
    }
    if (node.hasAttribute(c10::attr::Subgraph) && data && found.empty()) {
      found = find_data_branch(*node.g(c10::attr::Subgraph), state_);
    }
    if (!data) return;
    data_.insert(node.outputs().begin(), node.outputs().end());
    // A write marks its target, and whatever the target is a view or a member of.
    const c10::FunctionSchema* schema = node.maybeSchema();
    if (schema == nullptr || !schema->is_mutable()) return;
    for (Value* target = node.input(0);
         data_.insert(target).second && !target->node()->inputs().empty();) {
      target = target->node()->input(0);
      if (!holds_tensors(target->type()) || target->type()->is_module()) break;
    }
  }

  std::unordered_set<Value*> data_;
  const Attributes& state_;
};

}  // namespace

std::string find_data_branch(torch::jit::Graph& graph, const Attributes& state) {
  const auto inputs = graph.inputs();
  Flow flow(inputs.slice(!inputs.empty() && inputs[0]->type()->is_module() ? 1 : 0), state);
  while (flow.spread(*graph.block())) {
  }
  return flow.found;
}

}  // namespace jitney::torchscript
