// Chooses which implementation of an operator runs on a tensor, and launches CUDA kernels.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "ops/kernels/cuda/element.h"

namespace jitney {

enum class Implementation : uint8_t { cpu, cuda, aten };

// Chooses by the tensor's device. For tests, the environment variable JITNEY_KERNELS overrides the
// choice: `aten` uses plain ATen operations on every device, and `cuda-on-host` runs the CUDA
// kernels' code on CPU tensors.
Implementation implementation_for(const at::Tensor& tensor);

// Runs a CUDA kernel on the current stream of the device of `where`. If that device is the CPU, it
// runs the kernel's code on the host.
template <class Work>
void run_cuda_kernel(const at::Tensor& where, int64_t count, const Work& work) {
  if (where.is_cpu() || count == 0) return cuda::run_on_host(work, count);
#ifdef JITNEY_WITH_CUDA
  const c10::DeviceGuard device(where.device());
  const c10::Stream stream = c10::impl::VirtualGuardImpl(at::kCUDA).getStream(where.device());
  const char* failure = cuda::launch(work, count, stream.native_handle());
  TORCH_CHECK(failure == nullptr, "a jitney CUDA kernel failed to launch: ", failure,
              "; build jitney for this GPU, or set JITNEY_KERNELS=aten");
#else
  TORCH_INTERNAL_ASSERT(false, "this build has no CUDA kernels");
#endif
}

}  // namespace jitney
