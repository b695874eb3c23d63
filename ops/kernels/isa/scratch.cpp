#include "ops/kernels/isa/scratch.h"

#include <bit>
#include <new>
#include <utility>

namespace jitney::cpu {
namespace {

thread_local ScratchCache* active_cache = nullptr;

void*& next_block(void* block) { return *static_cast<void**>(block); }

size_t size_class(size_t bytes) { return std::bit_width((bytes - 1) | 63); }

}  // namespace

void* take_scratch(size_t bytes) {
  if (active_cache == nullptr) return ::operator new(bytes);
  if (size_class(bytes) > 48) throw std::bad_alloc();
  void*& first = active_cache->idle_[size_class(bytes)];
  return first == nullptr ? ::operator new(size_t{1} << size_class(bytes))
                          : std::exchange(first, static_cast<void*>(next_block(first)));
}

void return_scratch(void* block, size_t bytes) {
  if (active_cache == nullptr) return ::operator delete(block);
  next_block(block) = std::exchange(active_cache->idle_[size_class(bytes)], block);
}

ScratchCache::~ScratchCache() {
  for (void* block : idle_) {
    while (block != nullptr)
      ::operator delete(std::exchange(block, static_cast<void*>(next_block(block))));
  }
}

ScratchCache::Use::Use(ScratchCache& cache) { active_cache = &cache; }

ScratchCache::Use::~Use() { active_cache = nullptr; }

}  // namespace jitney::cpu
