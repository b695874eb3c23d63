#include "backends/torchscript/optimizer.h"

#include "backends/torchscript/guards.h"
#include "backends/torchscript/passes/nodes.h"
#include "backends/torchscript/passes/passes.h"
#include "jitney/error.h"
#include "text.h"

namespace jitney::torchscript {
namespace {

// Such a block knows the operators to cast by their names.
bool has_autocast_block(const torch::jit::Module& module) {
  return std::ranges::any_of(module._ivalue()->compilation_unit()->get_functions(), [](auto* f) {
    return f->qualname().qualifiedName().find("autocast") != std::string::npos;
  });
}

bool is_random_or_prints(Node* node) {
  // These count as random for their dropout, of which loading warns if it is on.
  const bool only_dropout =
      is(node, {"scaled_dot_product_attention", "lstm", "gru", "rnn_tanh", "rnn_relu"});
  return (node->isNondeterministic() && !only_dropout) || node->kind() == c10::prim::Print ||
         is(node, {"save"});
}

}  // namespace

Optimized optimize(const torch::jit::Module& module,
                   const std::vector<torch::jit::Function*>& methods, const Attributes& written,
                   EvalGraphs& graphs) {
  if (has_autocast_block(module)) fail<Error>("it has an autocast block");
  const c10::AutoGradMode no_grad(false);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Optimized result;
  result.can_be_tried = graphs.training_warnings().empty();
  Packer packer;
  int frozen = 0, norms = 0, cells = 0;  // NOLINT(readability-isolate-declaration)
  std::vector<bool> any_strides;
  std::vector<torch::jit::Function*> functions;
  for (torch::jit::Function* method : methods) {
    std::shared_ptr<Graph> graph = graphs.of(*method).copy();
    frozen += freeze(graph, module, written);
    norms += fold_batch_norms(*graph);
    cells += fuse_lltm_cells(*graph);
    packer.run(*graph);
    // State would carry a tensor's strides to another graph.
    any_strides.push_back(written.empty() && free_strides(graph));
    for (Node* node : nodes_of(*graph)) {
      guard_unchecked_operator(node);
      if (is_random_or_prints(node)) result.can_be_tried = false;
    }
    // The optimising executor would fold a foreign operator whose inputs are now constants.
    const auto executor = std::ranges::any_of(nodes_of(*graph), is_foreign)
                              ? std::optional(torch::jit::ExecutorExecutionMode::SIMPLE)
                              : std::nullopt;
    result.functions.push_back(
        std::make_unique<torch::jit::GraphFunction>(method->qualname(), graph, nullptr, executor));
    functions.push_back(&result.functions.back()->setSchema(method->getSchema()));
  }

  // Folding has made constants of tensors that each call made anew.
  EvalGraphs rewritten;
  Effects effects = find_effects(module, functions, rewritten);
  if (effects.writes_constants) fail<Error>("it may write to a constant");
  result.effects = std::move(effects.methods);
  for (size_t i = 0; i < methods.size(); ++i) result.effects[i].any_strides = any_strides[i];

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
  if (std::ranges::count(any_strides, true) > 0) result.steps.emplace_back("channels kept last");
  return result;
}

void release_originals(const torch::jit::Module& module, const Optimized& optimized,
                       const Attributes& written) {
  Attributes needed = written;
  for (const auto& function : optimized.functions) {
    for (Node* node : nodes_of(*torch::jit::toGraphFunction(*function).graph())) {
      const bool calls = node->kind() == c10::prim::CallMethod;
      if (!calls && node->kind() != c10::prim::GetAttr) continue;
      const auto* owner = node->input(0)->type()->castRaw<c10::ClassType>();
      if (owner == nullptr || (calls && owner->is_module())) return;  // Any method may still run.
      needed.emplace(owner, node->s(c10::attr::name));
    }
  }
  for (const torch::jit::Module& part : module.modules()) {
    const c10::ClassTypePtr type = part.type();
    for (size_t slot = 0; slot < type->numAttributes(); ++slot) {
      if (part._ivalue()->getSlot(slot).isTensor() &&
          !needed.contains({type.get(), type->getAttributeName(slot)})) {
        part._ivalue()->setSlot(slot, {});
      }
    }
  }
  edit_nodes(module, [](Node* node) {
    if (node->kind() == c10::prim::Constant && is_tensor(node->output())) {
      node->t_(c10::attr::value, at::Tensor());
    }
  });
}

}  // namespace jitney::torchscript
