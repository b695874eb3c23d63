// Converts the dataclasses of jitney/serving/blueprint.py. Needs the GIL.
#pragma once

#include "python/bindings/gil.h"
#include "runtime/serving/servables/runners/blueprint.h"

namespace jitney::python {

serving::Blueprint blueprint_from(const py::handle& given);
serving::Launch launch_from(const py::handle& given);

}  // namespace jitney::python
