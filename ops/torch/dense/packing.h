// What the runtime's graph passes need to put the operators of `jitney_runtime` in a graph. Those
// are never saved and have no gradient, and their weights suit this process's CPU alone.
#pragma once

#include "jitney/ops.h"
#include "ops/kernels/dense/kernel.h"

namespace jitney::dense {

// How a residual r meets a layer's result y. The forms differ in strides, and in dtype promotion.
enum class Sum : uint8_t { y_plus_r, r_plus_y, y_in_place };

at::Tensor summed(const at::Tensor& y, const at::Tensor& r, Sum form);

// Whether jitney's kernels are a match for BLAS on this CPU.
JITNEY_API bool packing_pays();

// On the CPU, float32 and dense.
JITNEY_API bool is_plain(const at::Tensor& tensor);

// Plain, not empty, and not about to be cast by autocast.
bool suits_kernels(const at::Tensor& input);

// As tensor.contiguous(format), but several times faster where that moves the channels.
JITNEY_API at::Tensor laid_out(const at::Tensor& tensor, at::MemoryFormat format);

// From [outputs, depth] or [outputs, a group's channels, height, width].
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
