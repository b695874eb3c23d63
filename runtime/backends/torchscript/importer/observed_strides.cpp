#include "runtime/backends/torchscript/importer/observed_strides.h"

#include <ranges>

#include "runtime/backends/torchscript/importer/allowlist.h"

namespace jitney::torchscript {
namespace {

bool reads_strides(Node* node) {
  // Random numbers are drawn in the order of memory.
  return is_foreign(node) || calls_out(node) || draws_random_numbers(node) ||
         is(node, {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "stride",
                   "is_contiguous", "storage_offset", "view_as_complex", "_unsafe_view",
                   "view_copy", "resize_", "resize_as_", "set_", "is_set_to"}) ||
         (is(node, {"view"}) && node->input(1)->type()->kind() != c10::TypeKind::ListType);
}

// Whether the strides decide if its result is a copy, which a later write would reveal.
bool may_copy(Node* node) {
  if (is(node, {"to"}) && node->hasNamedInput("memory_format")) {
    return !node->namedInput("memory_format")->mustBeNone();
  }
  return is(node, {"view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "contiguous"});
}

bool may_round_by_layout(const Node* node) {
  return !node->kind().is_prim() && lowering_of(node, /*bit_exact=*/true) == nullptr;
}

// Whether the strides of its inputs leave no trace in its results.
bool forgets_strides(const Node* node) {
  const engine::Lowering* lowering = lowering_of(node);
  return lowering != nullptr && lowering->result == engine::Lowering::Result::contiguous;
}

// Follows the observed values back to everything that their strides derive from.
class StrideFlow {
 public:
  StrideFlow(const Effects& effects, bool bit_exact) : effects_(effects), bit_exact_(bit_exact) {}

  // Returns whether it found more.
  bool visit(const std::vector<Node*>& nodes) {
    const auto before = std::pair(observed.size(), observes_stored_);
    for (Node* node : std::views::reverse(nodes)) visit(node);
    return before != std::pair(observed.size(), observes_stored_);
  }

  std::unordered_set<const Value*> observed;

 private:
  void visit(Node* node) {
    bool is_observed = any_observed(node->outputs());
    for (torch::jit::Block* block : node->blocks()) is_observed |= any_observed(block->inputs());
    if (is_observed && node->kind() == c10::prim::GetAttr) observes_stored_ = true;
    const bool stores = node->kind() == c10::prim::SetAttr ||
                        (node->blocks().empty() && may_write(node) && !node->inputs().empty() &&
                         !is_tensor(node->input(0)));
    if ((is_observed && !forgets_strides(node)) || (stores && observes_stored_) ||
        reads_strides(node) || (may_copy(node) && !effects_.is_read_only(node->output())) ||
        (bit_exact_ && may_round_by_layout(node))) {
      mark(node->inputs());
      for (torch::jit::Block* block : node->blocks()) mark(block->outputs());
    }
  }

  [[nodiscard]] bool any_observed(at::ArrayRef<Value*> values) const {
    return std::ranges::any_of(values,
                               [&](const Value* value) { return observed.contains(value); });
  }

  void mark(at::ArrayRef<Value*> values) {
    for (const Value* value : values) {
      if (!holds_tensors(value->type()) && !holds_objects(value->type())) continue;
      observed.insert(value);
      observes_stored_ |= !is_tensor(value) && !effects_.is_read_only(value);
    }
  }

  const Effects& effects_;
  bool bit_exact_;
  // Whether an observed tensor may have come out of an attribute, or of a container that changes.
  // Every tensor that is put into one then counts as observed.
  bool observes_stored_ = false;
};

}  // namespace

std::unordered_set<const Value*> find_observed_strides(const std::vector<Graph*>& methods,
                                                       const Effects& effects, bool bit_exact) {
  std::vector<Node*> nodes;
  for (Graph* method : methods) {
    std::ranges::copy(nodes_of(*method, /*subgraphs=*/false), std::back_inserter(nodes));
  }
  StrideFlow flow(effects, bit_exact);
  while (flow.visit(nodes)) {
  }
  return std::move(flow.observed);
}

}  // namespace jitney::torchscript
