#pragma once

#include <pybind11/pybind11.h>

namespace jitney::python {

void bind_torchscript(pybind11::module_& m);

}  // namespace jitney::python
