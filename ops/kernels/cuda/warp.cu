#include "ops/kernels/cuda/launch.cuh"
#include "ops/kernels/cuda/warp.h"

namespace jitney::cuda {

#define JITNEY_FOR_EACH_MODE(Work, T)                             \
  template const char* launch(const Work<T, 1>&, int64_t, void*); \
  template const char* launch(const Work<T, 2>&, int64_t, void*); \
  template const char* launch(const Work<T, 4>&, int64_t, void*);

JITNEY_FOR_EACH_MODE(WarpForward, uint8_t)
JITNEY_FOR_EACH_MODE(WarpForward, uint16_t)
JITNEY_FOR_EACH_MODE(WarpForward, Half)
JITNEY_FOR_EACH_MODE(WarpForward, BFloat16)
JITNEY_FOR_EACH_MODE(WarpForward, float)
JITNEY_FOR_EACH_MODE(WarpForward, double)
JITNEY_FOR_EACH_MODE(WarpBackward, float)
JITNEY_FOR_EACH_MODE(WarpBackward, double)
template const char* launch(const WarpMatrices&, int64_t, void*);

}  // namespace jitney::cuda
