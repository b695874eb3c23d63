#include <ATen/Parallel.h>

#include "ops/kernels/isa/executor.h"

namespace jitney::cpu {

Executor torch_executor() {
  return {.threads = at::in_parallel_region() ? 1 : at::get_num_threads(),
          .split = [](int64_t count, Executor::Body body, const void* context) {
            at::parallel_for(0, count, 1,
                             [&](int64_t begin, int64_t end) { body(context, begin, end); });
          }};
}

}  // namespace jitney::cpu
