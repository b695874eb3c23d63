#pragma once

#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>

namespace jitney {

// A file's whole content. Throws std::runtime_error if it is unreadable or over `max_bytes`.
inline std::string read_file(const std::filesystem::path& path, uintmax_t max_bytes) {
  const uintmax_t size = std::filesystem::file_size(path);
  if (size > max_bytes) {
    throw std::runtime_error("the file is too large: over " + std::to_string(max_bytes) + " bytes");
  }
  std::string bytes(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes))) {
    throw std::runtime_error("the file cannot be read");
  }
  return bytes;
}

}  // namespace jitney
