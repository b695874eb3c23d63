// Lets workers share a GPU without waiting for each other.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/StreamGuard.h>

#include "jitney/signature.h"

namespace jitney {

// While it lives, a worker's call runs on that worker's own CUDA stream, and its tensors go to and
// from the device through pinned memory. It does nothing on the CPU, on threads that are not
// workers, or for inputs already on the device, which belong to their caller's CUDA stream.
class DeviceTransfer {
 public:
  // State outlives a call, so a `stateful` model stays on the default CUDA stream.
  DeviceTransfer(c10::Device device, bool stateful, const NamedValues& inputs);

  static void make_this_thread_a_worker();

  // Waits for what this thread has queued on the device, such as the upload of weights.
  static void synchronize(c10::Device device);

  void upload(std::vector<c10::IValue>& arguments) const;
  [[nodiscard]] c10::IValue download(c10::IValue result) const;

 private:
  c10::Device device_;
  bool staged_;
  c10::OptionalStreamGuard stream_;
};

}  // namespace jitney
