// Chooses the backend for a file, by its content.
#pragma once

#include "runtime/backends/backend.h"
#include "runtime/backends/folder.h"

namespace jitney {

// With its index. Throws LoadError.
c10::Device usable_device(const std::string& name);

// Throws the reason why it cannot.
std::unique_ptr<Backend> open_backend(const std::filesystem::path& path,
                                      const LoadOptions& options);

struct Opened {
  std::unique_ptr<Backend> backend;
  std::string method;  // Empty for the default.
  std::optional<std::string> warning;
  int threads = INT_MAX;  // For one call.
};

// The winner or, where that cannot run, the original.
Opened open_folder(const OptimizedFolder& folder, const LoadOptions& options);

}  // namespace jitney
