// Programs that Python runs, for the runtime to call.
#pragma once

#include <pybind11/pybind11.h>

#include "jitney/program.h"

namespace jitney::python {

// `open(format)` gives a jitney.model.backends.Program. It must outlive the result, but not its programs.
ProgramHost host_of(const pybind11::function& open);

}  // namespace jitney::python
