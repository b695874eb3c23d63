// Assigns offsets in one arena to buffers whose lifetimes are known.
#pragma once

#include <cstdint>
#include <span>

namespace jitney::engine {

struct ArenaBuffer {
  int64_t size;
  int first_step, last_step;  // Inclusive.
  int64_t offset = 0;
};

// Sets each offset so that two buffers that are alive in one step never overlap, and returns the
// size of the arena. The buffers must be in the order of their first steps.
int64_t assign_offsets(std::span<ArenaBuffer* const> buffers);

}  // namespace jitney::engine
