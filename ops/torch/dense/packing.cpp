#include "ops/torch/dense/packing.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/kron.h>

#include "ops/torch/adapter.h"

namespace jitney::dense {
namespace {

// [..., outputs, K] to [..., panels, K, width]
at::Tensor in_panels(const at::Tensor& matrices, int64_t width) {
  const int64_t missing = -matrices.size(-2) & (width - 1);
  const at::Tensor whole =
      missing == 0 ? matrices : at::constant_pad_nd(matrices, {0, 0, 0, missing});
  return whole.unflatten(-2, {-1, width}).transpose(-1, -2).clone(at::MemoryFormat::Contiguous);
}

// Filters that count, difference, select or were pruned repeat a magnitude among their nine taps,
// or hold only short binary fractions. Learned ones hardly ever do.
bool looks_designed(const at::Tensor& weight) {
  const at::Tensor scaled = weight.mul(256);
  if (scaled.equal(scaled.round())) return true;
  const at::Tensor taps = weight.abs().contiguous();
  const auto* filter = taps.const_data_ptr<float>();
  for (int64_t output = 0; output < weight.size(0); ++output) {
    int64_t used = 0;
    int64_t repetitive = 0;
    for (int64_t channel = 0; channel < weight.size(1); ++channel, filter += 9) {
      int repeats = 0;
      for (int i = 1; i < 9; ++i) repeats += std::count(filter, filter + i, filter[i]) > 0 ? 1 : 0;
      if (repeats == 8 && filter[0] < std::numeric_limits<float>::min()) continue;
      ++used;
      repetitive += repeats >= 3 ? 1 : 0;
    }
    if (2 * repetitive > used) return true;
  }
  return false;
}

}  // namespace

Layout::Layout(int64_t outputs, int64_t channels, int64_t groups)
    : outputs(outputs),
      parts(channels == 1 && outputs == groups ? 1 : groups),
      width(groups == 1 ? panel_width(cpu::active_isa()) : vector_width(cpu::active_isa())) {}

bool packing_pays() { return cpu::active_isa() != cpu::Isa::generic; }

bool suits_kernels(const at::Tensor& input) {
  return is_cpu_float32(input) && input.numel() > 0 &&
         c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutocastCPU);
}

at::Tensor pack(const at::Tensor& weight, int64_t groups) {
  const at::Tensor matrix = weight.dim() == 2 ? weight : weight.permute({0, 2, 3, 1}).flatten(1);
  const Layout layout(weight.size(0), weight.size(1), groups);
  return in_panels(matrix.unflatten(0, {layout.parts, -1}), layout.width).flatten(0, 1);
}

std::optional<at::Tensor> transform(const at::Tensor& weight) {
  const int64_t outputs = weight.size(0);
  const int64_t channels = weight.size(1);
  if (weight.size(2) != 3 || weight.size(3) != 3 || std::min(outputs, channels) < 16 ||
      outputs * channels > (1 << 17) || looks_designed(weight)) {
    return std::nullopt;
  }
  // Row i evaluates a kernel's polynomial at point i, over that point's Lagrange denominator.
  const double points[] = {0, kNear, -kNear, kFar, -kFar};
  double rows[kPoints][3] = {};
  for (int i = 0; i < kPoints - 1; ++i) {
    double denominator = 1;
    for (int j = 0; j < kPoints - 1; ++j) denominator *= i == j ? 1 : points[i] - points[j];
    for (int power = 0; power < 3; ++power)
      rows[i][power] = std::pow(points[i], power) / denominator;
  }
  rows[kPoints - 1][2] = 1;
  const at::Tensor one_way = at::from_blob(&rows, {kPoints, 3}, at::kDouble);
  const at::Tensor values =
      at::kron(one_way, one_way).mm(weight.to(at::kDouble).reshape({-1, 9}).t());
  return in_panels(values.to(at::kFloat).view({-1, outputs, channels}),
                   panel_width(cpu::active_isa()));
}

at::Tensor unpack(const at::Tensor& packed, at::IntArrayRef sizes, int64_t groups) {
  const Layout layout(sizes[0], sizes[1], groups);
  at::Tensor matrix = packed.transpose(1, 2)
                          .reshape({layout.parts, -1, packed.size(1)})
                          .narrow(1, 0, layout.outputs / layout.parts)
                          .flatten(0, 1);
  if (sizes.size() == 2) return matrix;
  return matrix.reshape({sizes[0], sizes[2], sizes[3], sizes[1]}).permute({0, 3, 1, 2});
}

}  // namespace jitney::dense
