// Finds what a module's methods may write to, through views and containers too.
#pragma once

#include "runtime/backends/torchscript/graphs.h"
#include "runtime/backends/torchscript/state.h"

namespace jitney::torchscript {

struct MethodEffects {
  bool needs_own_inputs = false;       // It may write to an input, or keep one.
  bool may_return_own_memory = false;  // A result may alias an attribute or a constant.
  bool may_be_random = false;
  bool computes_gradients = false;
  bool marks_gradient_inputs = false;  // It calls requires_grad_() itself.
};

// "Exposed" memory is passed to a custom operator, whose schema may hide a write to it.
struct Effects {
  Attributes written;
  Attributes exposed;  // Without parameters, and without the written ones.
  // Tensors among the graphs' constants, identified by memory_of().
  std::set<const void*> written_constants, exposed_constants;
  std::vector<MethodEffects> methods;

  // Whether a value of a method's graph is neither written nor exposed. Also true for a value that
  // was added to the graph after the analysis.
  [[nodiscard]] bool is_read_only(const torch::jit::Value* value) const {
    return !writable.contains({value->owningGraph(), value->unique()});
  }
  std::set<std::pair<const torch::jit::Graph*, size_t>> writable;
};

// Whether the operator may return its input, or a view of it, although its schema does not say so.
bool hides_an_alias(const torch::jit::Node* node);

// Takes inlined graphs in eval mode, and errs towards finding an effect. `callees` supplies the
// methods that they call through interfaces.
Effects find_effects(const torch::jit::Module& module,
                     const std::vector<torch::jit::Graph*>& methods, EvalGraphs& callees);

}  // namespace jitney::torchscript
