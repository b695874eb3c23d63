// Scratch memory for kernels.
#pragma once

#include <cstddef>
#include <new>

#include "ops/kernels/isa/simd.h"

namespace jitney::JITNEY_ISA {

// An uninitialised array, aligned to a cache line.
template <class T>
class Buffer {
 public:
  // Aligned by hand: glibc's aligned allocation bypasses its per-thread cache.
  explicit Buffer(int64_t count)
      : block_(static_cast<char*>(::operator new(count * sizeof(T) + kLine))) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { ::operator delete(block_); }

  [[nodiscard]] T* data() const {
    return reinterpret_cast<T*>(block_ + kLine - reinterpret_cast<uintptr_t>(block_) % kLine);
  }

 private:
  static constexpr size_t kLine = 64;
  char* block_;
};

}  // namespace jitney::JITNEY_ISA
