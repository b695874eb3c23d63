// Runs a method: the engine's segments, and between them the instructions that stay with torch.
#pragma once

#include "runtime/backends/torchscript/importer/segment_cache.h"

namespace jitney::torchscript {

// What all compiled methods and streams of a model share.
struct EngineMemory {
  Weights weights;
  engine::ArenaPool arenas;
};

// Compiles a segment when a call first reaches it with new sizes. Any thread may call.
class CompiledMethod {
 public:
  CompiledMethod(std::unique_ptr<ImportedMethod> method, std::shared_ptr<EngineMemory> memory);

  // Replaces the module and the arguments by the result.
  void run(torch::jit::Stack& stack) const;

 private:
  class Call;
  // What is known of an instruction before any call.
  struct Site {
    bool may_start_segment = false;
    std::vector<int> last_reads;  // The slots of its block that nothing reads after it.
    SegmentCache segments;
  };

  void prepare(const engine::Block& block);

  std::shared_ptr<EngineMemory> memory_;
  std::unique_ptr<ImportedMethod> method_;
  mutable std::vector<Site> sites_;  // By the instruction's id.
  // By slot: whether a constant's memory has been pinned for torch to read.
  mutable std::vector<std::atomic<bool>> is_pinned_;
};

}  // namespace jitney::torchscript
