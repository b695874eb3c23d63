#pragma once

#include <filesystem>

namespace jitney {

// Loads a library of custom operators for good. Throws LoadError.
void load_op_library(const std::filesystem::path& path);

}  // namespace jitney
