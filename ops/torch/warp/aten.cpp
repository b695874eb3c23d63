// The warp in plain ATen operations, for any device. It gathers each tap itself, because
// grid_sample has different border modes, takes its coordinates in the image's dtype and does not
// handle w = 0.
#include <ATen/TensorOperators.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

#include "ops/torch/adapter.h"
#include "ops/torch/warp/device.h"

namespace jitney::warp {
namespace {

using at::Tensor;

// Each tensor is [batch, 1, pixels].
struct Tap {
  Tensor index, inside, weight, derivative;
};

std::vector<Tap> taps_along(Tensor at, int64_t side, const Problem& p,
                            at::ScalarType compute_type) {
  const bool is_periodic = p.border != Border::constant && p.border != Border::replicate;
  const int64_t period =
      std::max<int64_t>(p.border == Border::reflect_101 ? 2 * side - 2 : 2 * side, 2);
  at = is_periodic ? at.fmod(period) : at.clamp(-2 * kMaxSide, 2 * kMaxSide);
  const Tensor whole = p.mode == Mode::nearest ? at.round() : at.floor();
  const Tensor f = (at - whole).to(compute_type);
  const Tensor g = 1 - f;
  const Tensor one = at::ones_like(f);
  std::vector<Tap> taps{{{}, {}, one, one * 0}};
  if (p.mode == Mode::bilinear) taps = {{{}, {}, g, -one}, {{}, {}, f, one}};
  if (p.mode == Mode::bicubic) {
    const auto near = [](const Tensor& t, int sign) {
      return Tap{{},
                 {},
                 ((kCubicA + 2) * t - (kCubicA + 3)) * t * t + 1,
                 sign * (3 * (kCubicA + 2) * t - 2 * (kCubicA + 3)) * t};
    };
    const auto far = [](const Tensor& t, int sign) {
      return Tap{{}, {}, kCubicA * t * (1 - t) * (1 - t), sign * kCubicA * (1 - t) * (1 - 3 * t)};
    };
    taps = {far(f, 1), near(f, 1), near(g, -1), far(g, -1)};
  }
  int64_t offset = p.mode == Mode::bicubic ? -1 : 0;
  for (Tap& tap : taps) {
    Tensor index = whole.to(at::kLong) + offset++;
    if (is_periodic) index = index.remainder(p.border == Border::wrap ? side : period);
    if (is_periodic && p.border != Border::wrap) {
      index = index.minimum(period - index - (p.border == Border::reflect ? 1 : 0));
    }
    tap.index = index.clamp(0, side - 1);
    tap.inside = p.border == Border::constant ? tap.index == index : tap.index >= 0;
  }
  return taps;
}

struct Sampler {
  Sampler(const Arguments& arguments, const Tensor& maps, const Tensor& pixels)
      : p(arguments.problem) {
    const at::ScalarType dtype = arguments.image.scalar_type();
    const at::ScalarType compute_type = compute_dtype(arguments.image);
    source = arguments.image.to(compute_type).reshape({p.batch, p.channels, -1});
    fill = at::scalar_tensor(p.fill, source.options().dtype(at::kDouble));
    fill = saturate_cast(fill, dtype).to(compute_type);
    const Tensor homogeneous = maps.narrow(2, 0, 1) * pixels.select(1, 0) +
                               (maps.narrow(2, 1, 1) * pixels.select(1, 1) + maps.narrow(2, 2, 1));
    w = homogeneous.narrow(1, 2, 1);
    u = homogeneous.narrow(1, 0, 1) / w;
    v = homogeneous.narrow(1, 1, 1) / w;
    finite = u.isfinite() & v.isfinite();
    x_taps = taps_along(u.where(finite, 0), p.source.width, p, compute_type);
    y_taps = taps_along(v.where(finite, 0), p.source.height, p, compute_type);
  }

  static Tensor saturate_cast(const Tensor& values, at::ScalarType dtype) {
    if (c10::isFloatingType(dtype)) return values.to(dtype);
    return values.clamp(0, dtype == at::kByte ? 255 : 65535).round().to(dtype);
  }

  [[nodiscard]] Tensor flat_indices(const Tap& y, const Tap& x) const {
    return (y.index * p.source.width + x.index).expand({-1, p.channels, -1});
  }
  [[nodiscard]] Tensor values(const Tap& y, const Tap& x) const {
    return source.gather(2, flat_indices(y, x)).where(y.inside & x.inside, fill);
  }

  const Problem& p;
  Tensor source, fill, u, v, w, finite;
  std::vector<Tap> x_taps, y_taps;
};

}  // namespace

Tensor forward_with_aten(const Arguments& arguments, const Tensor& maps, const Tensor& pixels) {
  const Sampler s(arguments, maps, pixels);
  // A sample on a pixel's centre ignores its neighbours, even if they are NaN.
  const auto add = [](Tensor& sum, const Tensor& values, const Tap& tap) {
    const Tensor term = (values * tap.weight).where(tap.weight != 0, -0.0);
    sum = sum.defined() ? sum + term : term;
  };
  Tensor sum;
  for (const Tap& y : s.y_taps) {
    Tensor row_sum;
    for (const Tap& x : s.x_taps) add(row_sum, s.values(y, x), x);
    add(sum, row_sum, y);
  }
  return Sampler::saturate_cast(sum.where(s.finite, s.fill), arguments.image.scalar_type());
}

std::pair<Tensor, Tensor> backward_with_aten(const Arguments& arguments, const Tensor& maps,
                                             const Tensor& pixels, const Tensor& grad_result) {
  const Sampler s(arguments, maps, pixels);
  const Tensor incoming = grad_result.reshape({s.p.batch, s.p.channels, -1}).where(s.finite, 0);
  const Tensor grad_source = at::zeros_like(s.source, at::MemoryFormat::Contiguous);
  Tensor grad_u = at::zeros_like(s.u);
  Tensor grad_v = at::zeros_like(s.v);
  for (const Tap& y : s.y_taps) {
    for (const Tap& x : s.x_taps) {
      grad_source.scatter_add_(2, s.flat_indices(y, x),
                               (incoming * y.weight * x.weight).where(y.inside & x.inside, 0));
      if (s.p.mode == Mode::nearest) continue;
      const Tensor grad_weight = (incoming * s.values(y, x)).sum(1, /*keepdim=*/true);
      grad_u += grad_weight * y.weight * x.derivative;
      grad_v += grad_weight * y.derivative * x.weight;
    }
  }
  const Tensor grad_homogeneous =
      at::stack({grad_u, grad_v, -(grad_u * s.u + grad_v * s.v)}, 3) / s.w.unsqueeze(3);
  return {grad_source, grad_homogeneous.where(s.finite.unsqueeze(3), 0).squeeze(1)};
}

}  // namespace jitney::warp
