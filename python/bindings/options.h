// Converts between the runtime's serving options and the dataclasses of jitney.serving.options.
// Everything here needs the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include "jitney/serving_options.h"

namespace jitney::python {

QueueOptions queue_options_from(const pybind11::handle& given);
// Leaves the callbacks unset.
ServerOptions server_options_from(const pybind11::handle& given);

// The runtime's defaults, by the names of the dataclasses' fields. Times are in seconds.
pybind11::dict default_options();

}  // namespace jitney::python
