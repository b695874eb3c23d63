// Makes faster graphs of a module's methods.
#pragma once

#include "runtime/backends/torchscript/effects.h"
#include "runtime/backends/torchscript/originals.h"

namespace jitney::torchscript {

struct Optimized {
  // One for each method, with the same arguments.
  std::vector<std::shared_ptr<torch::jit::Graph>> graphs;
  std::vector<MethodEffects> effects;
  std::vector<std::string> steps;  // What was done, for people.
  // The module's weights that these graphs need only in packed form.
  std::vector<PackedWeight> replaced;
};

// Takes the methods' graphs in eval mode, and leaves them and the module as they are. Throws the
// reason if they cannot be rewritten safely.
Optimized optimize(const torch::jit::Module& module, const std::vector<torch::jit::Graph*>& methods,
                   const Attributes& state, EvalGraphs& graphs);

}  // namespace jitney::torchscript
