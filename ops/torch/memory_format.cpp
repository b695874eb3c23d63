#include "ops/torch/memory_format.h"

#include "ops/kernels/elementwise/transpose.h"
#include "ops/torch/adapter.h"

namespace jitney {

bool is_cpu_float32(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         tensor.scalar_type() == at::kFloat && !tensor.is_neg();
}

at::Tensor to_memory_format(const at::Tensor& tensor, at::MemoryFormat format) {
  if (!is_cpu_float32(tensor) || tensor.requires_grad() || tensor.dim() < 3 ||
      tensor.is_contiguous(format) || tensor.numel() == 0) {
    return tensor.contiguous(format);
  }
  const bool to_channels_first = format == at::MemoryFormat::Contiguous;
  const int64_t channels = tensor.size(1);
  const int64_t pixels = tensor.numel() / tensor.size(0) / channels;
  if (std::min(channels, pixels) < BatchTranspose::kMinSize ||
      !(to_channels_first ? tensor.movedim(1, -1) : tensor).is_contiguous()) {
    return tensor.contiguous(format);
  }
  at::Tensor output = empty_on_cpu(tensor.sizes(), at::kFloat, format);
  run_kernel<BatchTranspose>(
      BatchTranspose::Problem{.batch = tensor.size(0),
                              .rows = to_channels_first ? pixels : channels,
                              .columns = to_channels_first ? channels : pixels,
                              .input = tensor.const_data_ptr<float>()},
      output.mutable_data_ptr<float>());
  return output;
}

}  // namespace jitney
