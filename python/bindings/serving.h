#pragma once

#include <pybind11/pybind11.h>

namespace jitney::python {

// Batcher, Service and Server.
void bind_serving(pybind11::module_& m);

}  // namespace jitney::python
