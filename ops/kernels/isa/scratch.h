// The memory that a kernel takes for itself, for the time of one call.
#pragma once

#include <array>
#include <cstddef>

namespace jitney::cpu {

void* take_scratch(size_t bytes);
// On the thread that took it.
void return_scratch(void* block, size_t bytes);

// Keeps the blocks that a thread's kernels return, so that the same call again allocates nothing.
class ScratchCache {
 public:
  ScratchCache() = default;
  ScratchCache(const ScratchCache&) = delete;
  ScratchCache& operator=(const ScratchCache&) = delete;
  ~ScratchCache();

  // While it lives, this thread's kernels use the cache.
  class Use {
   public:
    explicit Use(ScratchCache& cache);
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use();
  };

 private:
  friend void* take_scratch(size_t);
  friend void return_scratch(void*, size_t);

  // A linked list for each power of two.
  std::array<void*, 65> idle_{};
};

}  // namespace jitney::cpu
