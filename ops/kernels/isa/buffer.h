// Scratch memory for kernels.
#pragma once

#include <cstddef>

#include "ops/kernels/isa/scratch.h"
#include "ops/kernels/isa/simd.h"

namespace jitney::JITNEY_ISA {

// An uninitialised array, aligned to a cache line.
template <class T>
class Buffer {
 public:
  // Aligned by hand: glibc's aligned allocation bypasses its per-thread cache.
  explicit Buffer(int64_t count)
      : bytes_(count * sizeof(T) + kLine), block_(static_cast<char*>(cpu::take_scratch(bytes_))) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { cpu::return_scratch(block_, bytes_); }

  [[nodiscard]] T* data() const {
    return reinterpret_cast<T*>(block_ + kLine - reinterpret_cast<uintptr_t>(block_) % kLine);
  }

 private:
  static constexpr size_t kLine = 64;
  size_t bytes_;
  char* block_;
};

}  // namespace jitney::JITNEY_ISA
