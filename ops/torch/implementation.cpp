#include "ops/torch/implementation.h"

#include <cstdlib>

#include "jitney/ops.h"

namespace jitney {

bool has_cuda_kernels() {
#ifdef JITNEY_WITH_CUDA
  return true;
#else
  return false;
#endif
}

Implementation implementation_for(const at::Tensor& tensor) {
  static const Implementation on_cpu = [] {
    const char* set = std::getenv("JITNEY_KERNELS");  // NOLINT(concurrency-mt-unsafe)
    const std::string_view name = set == nullptr ? "" : set;
    TORCH_CHECK(name.empty() || name == "aten" || name == "cuda-on-host", "JITNEY_KERNELS is '",
                name, "'; set it to aten or cuda-on-host, or unset it");
    return name.empty()     ? Implementation::cpu
           : name == "aten" ? Implementation::aten
                            : Implementation::cuda;
  }();
  if (tensor.is_cpu()) return on_cpu;
  return tensor.is_cuda() && has_cuda_kernels() && on_cpu != Implementation::aten
             ? Implementation::cuda
             : Implementation::aten;
}

}  // namespace jitney
