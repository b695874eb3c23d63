// Chooses the backend for a file or folder, by its content.
#pragma once

#include <climits>

#include "runtime/backends/backend.h"

namespace jitney {

// Returns the named device with its index. Throws LoadError if torch cannot use it.
c10::Device usable_device(const std::string& name);

struct Opened {
  std::unique_ptr<Backend> backend;
  std::string method;     // Empty for the default method.
  int threads = INT_MAX;  // The most that one call should use.
};

// Throws an exception whose message is the reason, without the path.
Opened open_model(const std::filesystem::path& path, const LoadOptions& options);

}  // namespace jitney
