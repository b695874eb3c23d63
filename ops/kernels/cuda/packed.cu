#include "ops/kernels/cuda/launch.cuh"
#include "ops/kernels/cuda/packed.h"

namespace jitney::cuda {

#define JITNEY_WIDTH(Bits)                                                    \
  template const char* launch(const PackedProduct<Bits, 1>&, int64_t, void*); \
  template const char* launch(const PackedProduct<Bits, 4>&, int64_t, void*); \
  template const char* launch(const PackedProduct<Bits, 8>&, int64_t, void*); \
  template const char* launch(const Unpack<Bits>&, int64_t, void*);

JITNEY_WIDTH(2)
JITNEY_WIDTH(3)
JITNEY_WIDTH(4)
JITNEY_WIDTH(5)
JITNEY_WIDTH(6)
JITNEY_WIDTH(7)
JITNEY_WIDTH(8)
template const char* launch(const RoundRows&, int64_t, void*);

}  // namespace jitney::cuda
