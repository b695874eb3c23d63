// Replays a method's repeated small calls from CUDA graphs. Launching the kernels one by one would
// take longer than running them.
#pragma once

#include <map>
#include <mutex>

#include "runtime/backends/cuda/graph.h"

namespace jitney::cuda {

// Only for a method that has no effect besides its result, and draws no random numbers. Any thread
// may call.
class Replays {
 public:
  // `report` is told once, when the first graph has been recorded.
  Replays(c10::Device device, std::function<void()> report)
      : device_(device), report_(std::move(report)) {}

  c10::IValue run(Arguments arguments, const Call& call);

 private:
  struct Shape {
    int calls = 0;
    std::unique_ptr<Graph> graph;
  };

  c10::Device device_;
  std::function<void()> report_;
  std::mutex mutex_;  // Guards what follows.
  std::map<std::vector<int64_t>, Shape> shapes_;
  int attempts_ = 0, graphs_ = 0;
};

}  // namespace jitney::cuda
