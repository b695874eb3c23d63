// Turns the trees that a package has for its arguments and its result into a program's interface.
#pragma once

#include "jitney/program.h"
#include "runtime/backends/aotinductor/wrapper.h"

namespace jitney::aotinductor {

// The trees are JSON, as torch's pytree writes it. `state` follows the inputs and the outputs.
ProgramInfo describe_call(const Wrapper& wrapper, const std::string& arguments,
                          const std::string& result, const NamedValues& state);

}  // namespace jitney::aotinductor
