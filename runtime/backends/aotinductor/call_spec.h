// Turns the pytrees of a package's arguments and result into a program's interface.
#pragma once

#include "jitney/program.h"
#include "runtime/backends/aotinductor/wrapper.h"

namespace jitney::aotinductor {

// The pytrees are in torch's JSON form. `state` is appended to both the inputs and the outputs.
ProgramInfo describe_call(const Wrapper& wrapper, const std::string& arguments,
                          const std::string& result, const NamedValues& state);

}  // namespace jitney::aotinductor
