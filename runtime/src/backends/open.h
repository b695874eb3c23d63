// Chooses the backend for a file, by its content.
#pragma once

#include "backends/backend.h"

namespace jitney {

// Throws the reason why it cannot.
std::unique_ptr<Backend> open_backend(const std::filesystem::path& path,
                                      const LoadOptions& options);

}  // namespace jitney
