// Which tensors the CPU kernels can read, and conversion to the memory format that they need.
#pragma once

#include "jitney/ops.h"

namespace jitney {

// Whether the tensor is a strided float32 CPU tensor whose memory holds its values as they are:
// not sparse, nested or lazily negated.
JITNEY_API bool is_cpu_float32(const at::Tensor& tensor);

// The same as tensor.contiguous(format), but several times faster between channels-first and
// channels-last.
JITNEY_API at::Tensor to_memory_format(const at::Tensor& tensor, at::MemoryFormat format);

}  // namespace jitney
