#pragma once

#include "runtime/backends/archive.h"
#include "runtime/backends/backend.h"

namespace jitney::torchscript {

// Throws LoadError.
std::unique_ptr<Backend> load(const Archive& archive, c10::Device device,
                              const LoadOptions& options);

}  // namespace jitney::torchscript
