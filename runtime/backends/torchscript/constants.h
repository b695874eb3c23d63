// A trace keeps a module's plain tensor attributes as constants, even those that calls write to.
#pragma once

#include "runtime/backends/torchscript/methods.h"
#include "runtime/backends/torchscript/state.h"

namespace jitney::torchscript {

// Turns each constant that holds some of this `memory` into an attribute of the module, so that
// every stream can have its own copy.
void lift_constants(torch::jit::Module& module, const std::vector<MethodGraph>& methods,
                    const std::set<const void*>& memory);

// Whether an entry of ModelInfo::state names an attribute that lift_constants() made.
JITNEY_API bool is_lifted_constant(std::string_view attribute);

}  // namespace jitney::torchscript
