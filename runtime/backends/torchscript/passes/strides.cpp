#include "runtime/backends/torchscript/passes/layout_readers.h"
#include "runtime/backends/torchscript/passes/nodes.h"
#include "runtime/backends/torchscript/passes/passes.h"

namespace jitney::torchscript {
namespace {

bool sees_strides(Node* node) {
  // Random numbers are drawn in the order of memory.
  return is_foreign(node) || calls_out(node) || draws_random_numbers(node) ||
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

// A layer's result is new, so no alias can tell that it was copied.
void make_contiguous(Node* layer) {
  Node* copy = layer->owningGraph()->create(
      c10::Symbol::fromQualString("jitney_runtime::channels_first"), 1);
  layer->output()->replaceAllUsesWith(copy->insertAfter(layer)->output());
  copy->addInput(layer->output());
}

}  // namespace

bool free_strides(Graph& graph, const Effects& effects, bool exact) {
  const auto layers = nodes_where(graph, is_packed_convolution);
  if (layers.empty()) return false;
  for (Node* node : nodes_of(graph)) {
    if (sees_strides(node) || (may_copy(node) && !effects.is_read_only(node->output()))) {
      return false;
    }
  }
  const auto sensitive = find_layout_sensitive(graph, exact);
  for (Node* layer : layers) {
    const torch::jit::WithInsertPoint before(layer);
    layer->replaceInput(layer->schema().argumentIndexWithName("any_strides").value_or(0),
                        graph.insertConstant(true));
    if (sensitive.contains(layer->output())) make_contiguous(layer);
  }
  for (Node* node : nodes_where(graph, [](Node* any) { return is(any, {"view", "view_as"}); })) {
    rename(node, is(node, {"view"}) ? c10::aten::reshape : c10::aten::reshape_as);
  }
  return true;
}

}  // namespace jitney::torchscript
