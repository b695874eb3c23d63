#include "runtime/backends/torchscript/optimizer.h"

#include "jitney/error.h"
#include "runtime/backends/torchscript/folding.h"
#include "runtime/backends/torchscript/passes/nodes.h"
#include "runtime/backends/torchscript/passes/passes.h"
#include "runtime/common/text.h"
#include "runtime/verify/comparison.h"

namespace jitney::torchscript {
namespace {

using Memory = std::set<const void*>;

void add_memory(const c10::IValue& value, Memory& memory) {
  for (const at::Tensor& tensor : tensors_in(value)) memory.insert(memory_of(tensor));
}

Memory memory_of_constants(const std::vector<Graph*>& graphs) {
  Memory memory;
  for (Graph* graph : graphs) {
    for (const c10::IValue& constant : constants_of(*graph)) add_memory(constant, memory);
  }
  return memory;
}

// The packed weights whose originals only the `original` graphs read.
std::vector<PackedWeight> find_replaced(const torch::jit::Module& module, const Attributes& state,
                                        const std::vector<Graph*>& original,
                                        const std::vector<Graph*>& rewritten,
                                        std::vector<PackedWeight> packed) {
  Attributes read = state;
  for (Graph* graph : rewritten) {
    for (Node* node : nodes_of(*graph)) {
      if (node->kind() == c10::prim::CallMethod) return {};  // Any method may still run.
      if (node->kind() != c10::prim::GetAttr) continue;
      read.emplace(node->input()->type()->castRaw<c10::ClassType>(), node->s(c10::attr::name));
    }
  }
  Memory own = memory_of_constants(original);
  Memory needed = memory_of_constants(rewritten);
  for (const auto& [path, attribute, value] : attributes_of(module)) {
    add_memory(value, read.contains(attribute) ? needed : own);
  }
  std::erase_if(packed, [&](const PackedWeight& weight) {
    const at::Tensor& x = weight.original;
    const bool fills = x.is_non_overlapping_and_dense() && x.nbytes() == x.storage().nbytes();
    return !fills || !own.contains(memory_of(x)) || !needed.insert(memory_of(x)).second;
  });
  return packed;
}

}  // namespace

Optimized optimize(const torch::jit::Module& module, const std::vector<Graph*>& methods,
                   const Attributes& state, EvalGraphs& graphs) {
  Optimized result;
  std::vector<Graph*> copies;
  int frozen = 0;
  for (Graph* method : methods) {
    copies.push_back(result.graphs.emplace_back(method->copy()).get());
    frozen += inline_attributes(*copies.back(), module, state);
  }

  // A quantized layer turns a changed last bit of its input into a whole step. So in a model that
  // has one, only those passes run that keep every bit.
  const bool exact = std::ranges::any_of(graphs.operators(), verify::rounds_to_integers);
  const Effects before = find_effects(module, copies, graphs);
  Packer packer;
  int norms = 0;
  int cells = 0;
  for (Graph* graph : copies) {
    fold_constants(*graph, [&](const Value* value) { return before.is_read_only(value); });
    remove_idle_dropout(*graph);
    if (!exact) norms += fold_batch_norms(*graph);
    if (!exact) cells += fuse_lltm_cells(*graph);
    packer.run(*graph, exact);
  }

  const Effects after = find_effects(module, copies, graphs);
  if (!after.written_constants.empty()) fail<Error>("it may write to a constant");
  result.effects = after.methods;
  // State would carry a tensor's strides to another graph.
  for (size_t i = 0; i < copies.size() && state.empty(); ++i) {
    result.effects[i].any_strides = free_strides(*copies[i], after, exact);
  }
  result.replaced = find_replaced(module, state, methods, copies, packer.weights());

  const auto report = [&](int count, const char* what) {
    if (count > 0) result.steps.push_back(c10::str(what, ": ", count));
  };
  report(frozen, "attributes frozen, and constants folded");
  report(norms, "batch norms folded into convolutions");
  report(cells, "LLTM cells fused");
  report(packer.linear_layers, "linear layers packed");
  report(packer.convolutions, "convolutions packed");
  report(packer.quantized, "quantized convolutions");
  report(packer.fused, "sums and activations fused into them");
  report(packer.attentions, "attention layers packed");
  if (std::ranges::any_of(result.effects, &MethodEffects::any_strides)) {
    result.steps.emplace_back("channels kept last");
  }
  return result;
}

}  // namespace jitney::torchscript
