// Programs that Python runs, for the runtime to call.
#pragma once

#include <pybind11/pybind11.h>

#include "jitney/program.h"

namespace jitney::python {

// `open(path, format)` returns a jitney.model.backends.Program. `open` must outlive the returned
// host, but need not outlive the programs.
ProgramHost host_of(const pybind11::function& open);

}  // namespace jitney::python
