#pragma once

#include <pybind11/pybind11.h>

namespace jitney::python {

void bind_weight_watch(pybind11::module_& m);

}  // namespace jitney::python
