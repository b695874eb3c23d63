// All three layers are in one file, so that the microkernel's many instantiations are compiled
// once.
#include "ops/kernels/quantized/kernel.h"

#include "ops/kernels/quantized/convolution.h"
#include "ops/kernels/quantized/depthwise.h"
#include "ops/kernels/quantized/linear.h"

namespace jitney::quantized {

template <>
void Linear::run<JITNEY_ISA::kIsa>(const Layer& layer, const Problem& problem,
                                   const cpu::Executor& executor) {
  JITNEY_ISA::linear(layer, problem, executor);
}

template <>
void Conv2d::run<JITNEY_ISA::kIsa>(const Layer& layer, const Problem& problem,
                                   const cpu::Executor& executor) {
  if (problem.depthwise) return JITNEY_ISA::Depthwise(layer, problem, executor).run(executor);
  JITNEY_ISA::Convolution(layer, problem, executor).run(executor);
}

}  // namespace jitney::quantized
