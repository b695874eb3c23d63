#pragma once

#include <filesystem>

namespace jitney {

// Loads a library of custom operators, which is never unloaded. Throws LoadError.
void load_op_library(const std::filesystem::path& path);

}  // namespace jitney
