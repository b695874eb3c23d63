// Gives a flat Program the arguments, results and state of the model that it was made from.
#pragma once

#include "runtime/backends/backend.h"

namespace jitney::program {

std::unique_ptr<Backend> wrap(std::unique_ptr<Program> program, std::string format);

}  // namespace jitney::program
