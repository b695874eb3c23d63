// Finds a module's methods, and builds one self-contained graph for each.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include "jitney/ops.h"

namespace jitney::torchscript {

struct MethodGraph {
  // Has the method's name, such as "forward" or "encoder.forward", and no `self`.
  c10::FunctionSchema schema;
  // Takes the root module and the arguments. Calls are inlined, and `forward` has its hooks around
  // it, as when Python calls the module.
  std::shared_ptr<torch::jit::Graph> graph;
};

// The module's own methods or, if it has none, those of the nearest submodules that have some.
// Also the `requested` one, if it names a submodule's method. Throws LoadError if there are none.
JITNEY_API std::vector<MethodGraph> find_methods(const torch::jit::Module& module,
                                                 const std::string& requested);

}  // namespace jitney::torchscript
