// An AOTInductor package as a Program. Opening one runs its native code.
#pragma once

#include "jitney/program.h"
#include "runtime/backends/archive.h"

namespace jitney::aotinductor {

// Throws LoadError.
std::unique_ptr<Program> open(const std::filesystem::path& path, const Archive& archive,
                              c10::Device device);

}  // namespace jitney::aotinductor
