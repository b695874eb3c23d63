#pragma once

#include <pybind11/pybind11.h>

namespace jitney::python {

// Binds the rules that name the members of nested values.
void bind_flat_names(pybind11::module_& m);

}  // namespace jitney::python
