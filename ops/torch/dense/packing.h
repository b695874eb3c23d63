// What the runtime's graph passes need to put the operators of `jitney_runtime` in a graph. Those
// are never saved and have no gradient, and their weights suit this process's CPU alone.
#pragma once

#include "jitney/ops.h"
#include "ops/kernels/dense/kernel.h"
#include "ops/torch/epilogue.h"
#include "ops/torch/memory_format.h"

namespace jitney::dense {

// Whether jitney's kernels are a match for BLAS on this CPU.
JITNEY_API bool packing_pays();

// A float32 CPU tensor that is not empty and not about to be cast by autocast.
bool suits_kernels(const at::Tensor& input);

// From [outputs, K] or [outputs, a group's channels, height, width].
JITNEY_API at::Tensor pack(const at::Tensor& weight, int64_t groups);

// The inverse of pack(), for a weight of these sizes.
JITNEY_API at::Tensor unpack(const at::Tensor& packed, at::IntArrayRef sizes, int64_t groups);

// Convolution::transformed. Nothing where it would not repay its memory, or where the weights look
// designed rather than learned, so that a model may count on exact results.
JITNEY_API std::optional<at::Tensor> transform(const at::Tensor& weight);

// The outputs fall into equal `parts`, each of which is padded to whole panels of `width`.
struct Layout {
  // `channels` are those of one group.
  Layout(int64_t outputs, int64_t channels, int64_t groups);

  int64_t outputs, parts, width;
};

}  // namespace jitney::dense
