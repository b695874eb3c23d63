// First fit, in the order of execution. That reuses the memory which was freed last and is still
// in the cache, and takes time in proportion to the buffers times those that are alive at once.
#include "runtime/engine/plan/arena_layout.h"

#include <algorithm>
#include <vector>

namespace jitney::engine {

int64_t assign_offsets(std::span<ArenaBuffer* const> buffers) {
  std::vector<const ArenaBuffer*> alive;  // By offset.
  int64_t total = 0;
  for (ArenaBuffer* buffer : buffers) {
    std::erase_if(alive,
                  [&](const ArenaBuffer* old) { return old->last_step < buffer->first_step; });
    auto next = alive.begin();
    for (buffer->offset = 0; next != alive.end() && (*next)->offset - buffer->offset < buffer->size;
         ++next) {
      buffer->offset = (*next)->offset + (*next)->size;
    }
    alive.insert(next, buffer);
    total = std::max(total, buffer->offset + buffer->size);
  }
  return total;
}

}  // namespace jitney::engine
