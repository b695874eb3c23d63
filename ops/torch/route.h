// Which implementation of an operator serves a tensor.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "ops/kernels/cuda/element.h"

namespace jitney {

enum class Route : uint8_t { cpu, cuda, aten };

// The environment variable JITNEY_KERNELS overrides it: `aten` takes plain ATen operations on every
// device, and `cuda-on-host` runs the CUDA kernels' code on CPU tensors. Both are for tests.
Route route_for(const at::Tensor& tensor);

// For the ATen operations inside an operator, which a caller's autocast would otherwise reach.
struct NoAutocast : c10::impl::ExcludeDispatchKeyGuard {
  NoAutocast() : ExcludeDispatchKeyGuard(c10::autocast_dispatch_keyset) {}
};

// Runs a CUDA kernel on the current stream of the device that `where` is on.
template <class Work>
void run_cuda_kernel(const at::Tensor& where, int64_t count, const Work& work) {
  if (where.is_cpu() || count == 0) return cuda::run_on_host(work, count);
#ifdef JITNEY_WITH_CUDA
  const c10::DeviceGuard device(where.device());
  const c10::Stream stream = c10::impl::VirtualGuardImpl(at::kCUDA).getStream(where.device());
  const char* failure = cuda::launch(work, count, stream.native_handle());
  TORCH_CHECK(failure == nullptr, "a CUDA kernel of jitney's did not start: ", failure,
              "; build jitney for this GPU, or set JITNEY_KERNELS=aten");
#else
  TORCH_INTERNAL_ASSERT(false, "this build has no CUDA kernels");
#endif
}

}  // namespace jitney
