#include "ops/kernels/cuda/launch.cuh"
#include "ops/kernels/cuda/lltm.h"

namespace jitney::cuda {

#define JITNEY_FOR_EACH_TYPE(Work)                                 \
  template const char* launch(const Work<float>&, int64_t, void*); \
  template const char* launch(const Work<double>&, int64_t, void*);

JITNEY_FOR_EACH_TYPE(LltmGates)
JITNEY_FOR_EACH_TYPE(LltmGateGradients)
JITNEY_FOR_EACH_TYPE(LltmCell)
JITNEY_FOR_EACH_TYPE(LltmForwardSteps)
JITNEY_FOR_EACH_TYPE(LltmBackwardSteps)

}  // namespace jitney::cuda
