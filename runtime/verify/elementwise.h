// The elementwise arithmetic that the comparison and the measure of loss share.
#pragma once

#include <ATen/core/Tensor.h>

#include <limits>

namespace jitney::verify {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

inline bool is_inexact(const at::Tensor& tensor) {
  return tensor.is_floating_point() || tensor.is_complex();
}

// Converts to a dense tensor on the CPU. Integers keep their dtype, so no bits are lost.
inline at::Tensor dense_cpu(const at::Tensor& tensor) {
  const at::Tensor host = tensor.detach().cpu();
  if (host.is_nested()) return host.to_padded_tensor(0);
  return host.is_quantized() ? host.dequantize() : host.to_dense();
}

inline at::Tensor widened(const at::Tensor& tensor) {
  return dense_cpu(tensor).to(tensor.is_complex() ? at::kComplexDouble : at::kDouble);
}

// |expected| as contiguous float64, with zero for what is not finite.
inline at::Tensor magnitudes_of(const at::Tensor& expected) {
  return widened(expected).abs().nan_to_num_(0, 0, 0).contiguous();
}

// |actual - expected| as contiguous float64. It is zero where both are NaN or the same infinity,
// and infinite where only one is.
inline at::Tensor absolute_errors(const at::Tensor& actual, const at::Tensor& expected) {
  const at::Tensor a = widened(actual);
  const at::Tensor e = widened(expected);
  const at::Tensor same = a.eq(e).logical_or_(a.isnan().logical_and_(e.isnan()));
  return a.sub(e).abs().nan_to_num_(kInfinity, kInfinity).masked_fill_(same, 0).contiguous();
}

}  // namespace jitney::verify
