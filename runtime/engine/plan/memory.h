// Aligned memory for packed weights and arenas, and the pool that arenas come from.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>

namespace jitney::engine {

// Uninitialised floats, aligned to a cache line, and on huge pages if there are enough of them.
class FloatBuffer {
 public:
  explicit FloatBuffer(int64_t size);
  FloatBuffer(const FloatBuffer&) = delete;
  FloatBuffer& operator=(const FloatBuffer&) = delete;
  ~FloatBuffer();

  [[nodiscard]] float* data() const { return data_; }
  [[nodiscard]] int64_t size() const { return size_; }

 private:
  int64_t size_;
  float* data_;
};

// Keeps the arenas of finished calls for the next ones, of any plan of a model. It takes no lock,
// so it also works in the child of a fork.
class ArenaPool {
  struct Arena {
    FloatBuffer memory;
    int oversized_uses = 0;  // Calls in a row that needed only a small part of it.
  };

 public:
  ArenaPool() = default;
  ArenaPool(const ArenaPool&) = delete;
  ArenaPool& operator=(const ArenaPool&) = delete;
  ~ArenaPool();

  // If false, an arena that one large call left is kept, so that no later call allocates.
  bool may_shrink = true;

  class Lease {
   public:
    Lease(ArenaPool& pool, int64_t floats);
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease();

    [[nodiscard]] const FloatBuffer& memory() const { return arena_->memory; }

   private:
    ArenaPool& pool_;
    std::unique_ptr<Arena> arena_;
  };

 private:
  // With more concurrent calls than this, the others' arenas are freed after each call.
  std::array<std::atomic<Arena*>, 64> idle_{};
};

}  // namespace jitney::engine
