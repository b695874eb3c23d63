#include "ops/kernels/cuda/launch.cuh"
#include "ops/kernels/cuda/packed.h"

namespace jitney::cuda {

#define JITNEY_FOR_BITS(Bits)                                                 \
  template const char* launch(const PackedProduct<Bits, 1>&, int64_t, void*); \
  template const char* launch(const PackedProduct<Bits, 4>&, int64_t, void*); \
  template const char* launch(const PackedProduct<Bits, 8>&, int64_t, void*); \
  template const char* launch(const DequantizeWeights<Bits>&, int64_t, void*);

JITNEY_FOR_BITS(2)
JITNEY_FOR_BITS(3)
JITNEY_FOR_BITS(4)
JITNEY_FOR_BITS(5)
JITNEY_FOR_BITS(6)
JITNEY_FOR_BITS(7)
JITNEY_FOR_BITS(8)
template const char* launch(const QuantizeRows&, int64_t, void*);

}  // namespace jitney::cuda
