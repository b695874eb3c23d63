#include <torch/csrc/jit/ir/alias_analysis.h>

#include "backends/torchscript/passes/nodes.h"
#include "backends/torchscript/passes/passes.h"

namespace jitney::torchscript {
namespace {

bool sees_strides(Node* node) {
  // Random numbers are drawn in the order of memory. These count as random only for their dropout.
  if (is(node, {"scaled_dot_product_attention", "lstm", "gru"})) return false;
  return is_foreign(node) || calls_out(node) || node->isNondeterministic() ||
         is(node, {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "stride",
                   "is_contiguous", "storage_offset", "view_as_complex", "_unsafe_view",
                   "view_copy", "resize_", "resize_as_", "set_"}) ||
         (is(node, {"view"}) && node->input(1)->type()->kind() != c10::TypeKind::ListType);
}

// Whether the strides decide if its result is a copy, which a later write would reveal.
bool may_copy(Node* node) {
  if (is(node, {"to"}) && node->hasNamedInput("memory_format")) {
    return !node->namedInput("memory_format")->mustBeNone();
  }
  return is(node, {"view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "contiguous"});
}

}  // namespace

bool free_strides(const std::shared_ptr<Graph>& graph) {
  const auto layers = nodes_where(*graph, [](Node* node) {
    const std::string_view name = node->kind().toQualString();
    return name == kPackedConvolution || name == kFusedQuantized;
  });
  if (layers.empty()) return false;
  const torch::jit::AliasDb aliases(graph);
  for (Node* node : nodes_of(*graph)) {
    if (sees_strides(node) || (may_copy(node) && aliases.hasWriters(node->output()))) return false;
  }
  for (Node* node : nodes_where(*graph, [](Node* any) { return is(any, {"view", "view_as"}); })) {
    node->replaceWithNewSymbol(is(node, {"view"}) ? c10::aten::reshape : c10::aten::reshape_as);
    node->destroy();
  }
  for (Node* layer : layers) {
    const torch::jit::WithInsertPoint before(layer);
    layer->replaceInput(layer->schema().argumentIndexWithName("any_strides").value_or(0),
                        graph->insertConstant(true));
  }
  return true;
}

}  // namespace jitney::torchscript
