// Runs a .jitney file beside torch: on the standalone engine, with torch's threads.
#pragma once

#include "jitney/program.h"

namespace jitney::standalone {

// Throws the reason if it cannot.
std::unique_ptr<Program> open(const std::filesystem::path& path, c10::Device device);

// Whether a .jitney file may use this operator, such as "aten::add.Tensor".
JITNEY_API bool has_operator(std::string_view name);

}  // namespace jitney::standalone
