// The outer layer of a .jitney file: safetensors with a version and a checksum.
// docs/standalone.md specifies the format.
#pragma once

#include <map>
#include <span>
#include <string>

#include "runtime/engine/graph/constant.h"
#include "runtime/engine/plan/memory.h"

namespace jitney::engine::standalone {

// Whether a file that begins with these bytes is a .jitney file, of any version.
bool has_magic(std::string_view start);

// Rewrites the checksum of a whole file that has been edited.
void update_checksum(std::span<char> file);

// A tensor in the file's memory. After it has been packed, its pages return to the system, and are
// rebuilt from the packed form if they are read again. Only a compilation may use it.
class StoredTensor : public Constant {
 public:
  StoredTensor(std::shared_ptr<FloatBuffer> file, char* data)
      : file_(std::move(file)), data_(data) {}

  [[nodiscard]] const void* read() const override;
  [[nodiscard]] const void* pin() const override;
  void free_if_packed();

 private:
  std::shared_ptr<FloatBuffer> file_;
  char* data_;
  mutable bool is_pinned_ = false;
  mutable const PackedWeights* source_ = nullptr;  // Set while the pages are freed.
};

struct Container {
  // Both throw Failure.
  static Container from_path(const char* path);
  static Container from_memory(std::string_view bytes);

  std::map<std::string, std::string> metadata;
  std::map<std::string, std::shared_ptr<StoredTensor>, std::less<>> tensors;
};

}  // namespace jitney::engine::standalone
