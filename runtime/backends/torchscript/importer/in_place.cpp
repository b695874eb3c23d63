#include "runtime/backends/torchscript/importer/in_place.h"

#include "runtime/backends/torchscript/importer/allowlist.h"
#include "runtime/backends/torchscript/passes/nodes.h"

namespace jitney::torchscript {
namespace {

// Whether it neither keeps a tensor that it is given, nor returns a view of one.
bool makes_new_tensors(const Node* node) {
  using enum engine::Lowering::Result;
  const engine::Lowering* lowering = lowering_of(node);
  return lowering != nullptr && lowering->result != view && lowering->result != structure;
}

// Whether only `writer`, and nodes that are done by then, can see the tensor.
bool is_private_to(const Value* tensor, const Node* writer) {
  const Node* producer = tensor->node();
  const auto is_harmless = [&](const torch::jit::Use& use) {
    return use.user == writer || (use.user->isBefore(writer) &&
                                  (makes_new_tensors(use.user) || is(use.user, {"size", "dim"})));
  };
  if (producer->owningBlock() != writer->owningBlock() ||
      !std::ranges::all_of(tensor->uses(), is_harmless)) {
    return false;
  }
  const bool is_whole_view = is(producer, {"view", "reshape", "flatten", "squeeze", "unsqueeze",
                                           "permute", "transpose", "contiguous", "to", "type_as"});
  if (!is_whole_view) return makes_new_tensors(producer);
  return is_private_to(producer->input(0), producer);
}

}  // namespace

void mark_private_writes(Graph& graph) {
  for (Node* node : nodes_of(graph, /*subgraphs=*/false)) {
    if (pure_lowering_of_write(node) == nullptr) continue;
    Value* target = node->input(0);
    target->replaceAllUsesDominatedByNodeWith(node, node->output());
    if (is_private_to(target, node)) node->i_(kPrivateWrite, 1);
  }
}

}  // namespace jitney::torchscript
