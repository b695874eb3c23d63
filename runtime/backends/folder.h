// A folder that `jitney optimize` wrote. docs/tuning.md has the format.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace jitney {

struct OptimizedFolder {
  static bool is_at(const std::filesystem::path& path);
  // Throws LoadError.
  static OptimizedFolder read(const std::filesystem::path& path);

  std::filesystem::path original, winner;
  std::string method;
  bool optimize = true;  // As in LoadOptions, for the winner.
  int threads;           // The most that a call of the winner gains from.
  // Why the winner must not even be tried on this machine.
  std::optional<std::string> objection;
};

}  // namespace jitney
