#include "runtime/engine/plan/memory.h"

#include <sys/mman.h>

#include <new>

namespace jitney::engine {
namespace {

constexpr std::align_val_t kLineAlignment{64};
constexpr size_t kPageBytes = 4096, kHugePageBytes = 2 << 20;
// Larger buffers are mapped, so that freeing one returns its memory to the system.
constexpr size_t kMinMappedBytes = 256 << 10;
// An arena that one large call left is given up after this many calls that need under a quarter.
constexpr int kMaxOversizedUses = 256;

size_t whole_pages(int64_t floats) {
  return (floats * sizeof(float) + kPageBytes - 1) / kPageBytes * kPageBytes;
}

void* map_aligned(size_t bytes) {
  size_t space = bytes + kHugePageBytes;
  void* block = mmap(nullptr, space, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (block == MAP_FAILED) throw std::bad_alloc();
  void* start = block;
  std::align(kHugePageBytes, bytes, start, space);
  if (start != block) munmap(block, bytes + kHugePageBytes - space);
  munmap(static_cast<char*>(start) + bytes, space - bytes);
  madvise(start, bytes, MADV_HUGEPAGE);
  return start;
}

}  // namespace

FloatBuffer::FloatBuffer(int64_t size)
    : size_(size),
      data_(static_cast<float*>(whole_pages(size) >= kMinMappedBytes
                                    ? map_aligned(whole_pages(size))
                                    : ::operator new(size * sizeof(float), kLineAlignment))) {}

FloatBuffer::~FloatBuffer() {
  if (whole_pages(size_) >= kMinMappedBytes) {
    munmap(data_, whole_pages(size_));
  } else {
    ::operator delete(data_, kLineAlignment);
  }
}

ArenaPool::~ArenaPool() {
  for (const std::atomic<Arena*>& slot : idle_) delete slot.load();
}

ArenaPool::Lease::Lease(ArenaPool& pool, int64_t floats) : pool_(pool) {
  for (std::atomic<Arena*>& slot : pool.idle_) {
    if (slot.load(std::memory_order_relaxed) != nullptr) arena_.reset(slot.exchange(nullptr));
    if (arena_) break;
  }
  if (arena_) {
    const int64_t size = arena_->memory.size();
    const bool is_oversized = pool.may_shrink && size / 4 > floats && size > (4 << 20);
    arena_->oversized_uses = is_oversized ? arena_->oversized_uses + 1 : 0;
    if (size >= floats && arena_->oversized_uses < kMaxOversizedUses) return;
  }
  arena_.reset();
  // Some slack, so that inputs of growing size do not each get a new arena.
  arena_.reset(new Arena{FloatBuffer(floats + floats / 4)});
}

ArenaPool::Lease::~Lease() {
  Arena* arena = arena_.release();
  for (std::atomic<Arena*>& slot : pool_.idle_) {
    Arena* empty = nullptr;
    if (slot.compare_exchange_strong(empty, arena)) return;
  }
  delete arena;
}

}  // namespace jitney::engine
