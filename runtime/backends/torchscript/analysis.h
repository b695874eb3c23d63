// What loading learns about a module from its graphs, before any method runs.
#pragma once

#include "jitney/model.h"
#include "runtime/backends/torchscript/effects.h"
#include "runtime/backends/torchscript/methods.h"

namespace jitney::torchscript {

struct ModuleAnalysis {
  EvalGraphs eval_graphs;
  std::vector<torch::jit::Graph*> graphs;  // Each method's graph in eval mode.
  Effects effects;
};

// Also turns each traced constant that a call may write to into an attribute of `module`, so that
// streams can copy it. Throws LoadError where that is not possible.
ModuleAnalysis analyze(torch::jit::Module& module, const std::vector<MethodGraph>& methods);

ModelInfo describe_module(const torch::jit::Module& module, const std::vector<MethodGraph>& methods,
                          const ModuleAnalysis& analysis);

}  // namespace jitney::torchscript
