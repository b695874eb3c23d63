// Turns rewritten graphs back into a module that can be saved.
#pragma once

#include "runtime/backends/torchscript/methods.h"

namespace jitney::torchscript {

// A new module whose only methods are copies of `methods`. It shares with `module` the attributes
// that their graphs use, and has no others. It has no hooks either, since the graphs include them.
//
// The methods must be the root module's own. Throws Error if one picks a submodule at run time.
JITNEY_API torch::jit::Module rebuild_module(const torch::jit::Module& module,
                                             const std::vector<MethodGraph>& methods);

}  // namespace jitney::torchscript
