// Makes faster functions of a module's methods.
#pragma once

#include "backends/torchscript/effects.h"

namespace jitney::torchscript {

struct Optimized {
  // One for each method, with the same arguments.
  std::vector<std::unique_ptr<torch::jit::Function>> functions;
  std::vector<MethodEffects> effects;
  std::vector<std::string> steps;  // What was done, for people.
  // False if a call is random or prints, so that a trial could not be compared or would show.
  bool can_be_tried = true;
};

// Leaves the module as it is. Throws the reason if it cannot be done safely.
Optimized optimize(const torch::jit::Module& module,
                   const std::vector<torch::jit::Function*>& methods, const Attributes& written,
                   EvalGraphs& graphs);

// Frees the weights that only the module's own methods need. Those must not run afterwards.
void release_originals(const torch::jit::Module& module, const Optimized& optimized,
                       const Attributes& written);

}  // namespace jitney::torchscript
