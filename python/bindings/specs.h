// Between signatures and the dataclasses of jitney.model.signature. All of this needs the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include "jitney/signature.h"

namespace jitney::python {

namespace py = pybind11;

// Returns a dict for each spec: the keyword arguments of Python's ValueSpec.
py::list to_python(const std::vector<ValueSpec>& specs);

std::vector<ValueSpec> specs_from(const py::handle& objects);
Signature signature_from(const py::handle& object);

}  // namespace jitney::python
