// A trace keeps a module's plain tensor attributes as constants, even those that calls write to.
#pragma once

#include "runtime/backends/torchscript/methods.h"
#include "runtime/backends/torchscript/state.h"

namespace jitney::torchscript {

// Makes an attribute of the module out of each constant that holds some of this `memory`, so that
// every stream can have a copy of its own.
void lift_constants(torch::jit::Module& module, const std::vector<MethodGraph>& methods,
                    const std::set<const void*>& memory);

}  // namespace jitney::torchscript
