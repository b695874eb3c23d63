#pragma once

#include <pybind11/pybind11.h>

namespace jitney::python {

// Binds what Python needs of runtime/backends: manifests, and the controls of ONNX Runtime.
void bind_backends(pybind11::module_& m);

}  // namespace jitney::python
