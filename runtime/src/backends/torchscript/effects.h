// Finds what a module's methods may write to, through views and containers too.
#pragma once

#include "backends/torchscript/graphs.h"
#include "backends/torchscript/state.h"

namespace jitney::torchscript {

struct MethodEffects {
  bool needs_own_inputs = false;       // It may write to an input, or keep one.
  bool may_return_own_memory = false;  // A result may alias an attribute or a constant.
  bool any_strides = false;            // A pass has changed the order of its results in memory.
};

struct Effects {
  Attributes written;
  bool writes_constants = false;
  std::vector<MethodEffects> methods;
};

// Errs towards finding an effect. Custom operators are taken at their schema's word.
Effects find_effects(const torch::jit::Module& module,
                     const std::vector<torch::jit::Function*>& methods, EvalGraphs& graphs);

}  // namespace jitney::torchscript
