// One call of a model, recorded as a CUDA graph.
#pragma once

#include <ATen/core/ivalue.h>

#include <functional>

namespace jitney::cuda {

using Arguments = std::vector<c10::IValue>;
using Call = std::function<c10::IValue(Arguments)>;

class Graph {
 public:
  // Null if the call reads device memory on the host, as `if x.sum() > 0` and nonzero() do, or
  // copies to or from the host. So the work of a recorded call depends only on its arguments'
  // sizes and scalars. Also null in a build without CUDA. It runs `call` twice.
  static std::unique_ptr<Graph> record(c10::Device device, const Arguments& arguments,
                                       const Call& call);
  // Whether this thread's work on the device is going into a graph of the user's own.
  static bool is_recording(c10::Device device);

  virtual ~Graph() = default;

  // The arguments differ from the recorded ones only in their tensors' values. Any thread may
  // call. The work is ordered on the caller's CUDA stream, and the result is the caller's to keep.
  [[nodiscard]] virtual c10::IValue replay(const Arguments& arguments) const = 0;
};

}  // namespace jitney::cuda
