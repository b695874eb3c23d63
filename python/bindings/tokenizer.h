// A tokenizer that Python runs, for the runtime to call.
#pragma once

#include <pybind11/pybind11.h>

#include "jitney/tokenizer.h"

namespace jitney::python {

// Takes a tokenizers.Tokenizer that neither pads nor truncates.
std::shared_ptr<const Tokenizer> tokenizer_of(const pybind11::object& tokenizer);

}  // namespace jitney::python
