// The warp in plain ATen operations, for any device. grid_sample has other borders, takes its
// coordinates in the image's dtype and has no rule for w = 0, so the taps are gathered one by one.
#include <ATen/TensorOperators.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

#include "ops/torch/warp/device.h"

namespace jitney::warp {
namespace {

using at::Tensor;

// Each is [batch, 1, pixels].
struct Tap {
  Tensor index, inside, weight, slope;
};

std::vector<Tap> taps_along(Tensor at, int64_t side, const Problem& p, at::ScalarType real) {
  const bool repeats = p.border != Border::constant && p.border != Border::replicate;
  const int64_t period =
      std::max<int64_t>(p.border == Border::reflect_101 ? 2 * side - 2 : 2 * side, 2);
  at = repeats ? at.fmod(period) : at.clamp(-2 * kMaxSide, 2 * kMaxSide);
  const Tensor whole = p.mode == Mode::nearest ? at.round() : at.floor();
  const Tensor f = (at - whole).to(real);
  const Tensor g = 1 - f;
  const Tensor one = at::ones_like(f);
  std::vector<Tap> taps{{{}, {}, one, one * 0}};
  if (p.mode == Mode::bilinear) taps = {{{}, {}, g, -one}, {{}, {}, f, one}};
  if (p.mode == Mode::bicubic) {
    const auto near = [](const Tensor& t, int sign) {
      return Tap{{},
                 {},
                 ((kCubic + 2) * t - (kCubic + 3)) * t * t + 1,
                 sign * (3 * (kCubic + 2) * t - 2 * (kCubic + 3)) * t};
    };
    const auto far = [](const Tensor& t, int sign) {
      return Tap{{}, {}, kCubic * t * (1 - t) * (1 - t), sign * kCubic * (1 - t) * (1 - 3 * t)};
    };
    taps = {far(f, 1), near(f, 1), near(g, -1), far(g, -1)};
  }
  int64_t offset = p.mode == Mode::bicubic ? -1 : 0;
  for (Tap& tap : taps) {
    Tensor index = whole.to(at::kLong) + offset++;
    if (repeats) index = index.remainder(p.border == Border::wrap ? side : period);
    if (repeats && p.border != Border::wrap) {
      index = index.minimum(period - index - (p.border == Border::reflect ? 1 : 0));
    }
    tap.index = index.clamp(0, side - 1);
    tap.inside = p.border == Border::constant ? tap.index == index : tap.index >= 0;
  }
  return taps;
}

struct Sampler {
  Sampler(const Call& call, const Tensor& maps, const Tensor& pixels) : p(call.problem) {
    const at::ScalarType dtype = call.image.scalar_type();
    const at::ScalarType real = dtype == at::kDouble ? at::kDouble : at::kFloat;
    source = call.image.to(real).reshape({p.batch, p.channels, -1});
    fill = at::scalar_tensor(p.fill, source.options().dtype(at::kDouble));
    fill = stored(fill, dtype).to(real);
    const Tensor sums = maps.narrow(2, 0, 1) * pixels.select(1, 0) +
                        (maps.narrow(2, 1, 1) * pixels.select(1, 1) + maps.narrow(2, 2, 1));
    w = sums.narrow(1, 2, 1);
    u = sums.narrow(1, 0, 1) / w;
    v = sums.narrow(1, 1, 1) / w;
    finite = u.isfinite() & v.isfinite();
    across = taps_along(u.where(finite, 0), p.source.width, p, real);
    down = taps_along(v.where(finite, 0), p.source.height, p, real);
  }

  static Tensor stored(const Tensor& values, at::ScalarType dtype) {
    if (c10::isFloatingType(dtype)) return values.to(dtype);
    return values.clamp(0, dtype == at::kByte ? 255 : 65535).round().to(dtype);
  }

  [[nodiscard]] Tensor places(const Tap& y, const Tap& x) const {
    return (y.index * p.source.width + x.index).expand({-1, p.channels, -1});
  }
  [[nodiscard]] Tensor values(const Tap& y, const Tap& x) const {
    return source.gather(2, places(y, x)).where(y.inside & x.inside, fill);
  }

  const Problem& p;
  Tensor source, fill, u, v, w, finite;
  std::vector<Tap> across, down;
};

}  // namespace

Tensor sample_with_aten(const Call& call, const Tensor& maps, const Tensor& pixels) {
  const Sampler s(call, maps, pixels);
  // A sample on a pixel's centre ignores its neighbours, even if they are NaN.
  const auto add = [](Tensor& sum, const Tensor& values, const Tap& tap) {
    const Tensor term = (values * tap.weight).where(tap.weight != 0, -0.0);
    sum = sum.defined() ? sum + term : term;
  };
  Tensor sum;
  for (const Tap& y : s.down) {
    Tensor line;
    for (const Tap& x : s.across) add(line, s.values(y, x), x);
    add(sum, line, y);
  }
  return Sampler::stored(sum.where(s.finite, s.fill), call.image.scalar_type());
}

std::pair<Tensor, Tensor> differentiate_with_aten(const Call& call, const Tensor& maps,
                                                  const Tensor& pixels, const Tensor& of_result) {
  const Sampler s(call, maps, pixels);
  const Tensor incoming = of_result.reshape({s.p.batch, s.p.channels, -1}).where(s.finite, 0);
  const Tensor of_source = at::zeros_like(s.source, at::MemoryFormat::Contiguous);
  Tensor of_u = at::zeros_like(s.u);
  Tensor of_v = at::zeros_like(s.v);
  for (const Tap& y : s.down) {
    for (const Tap& x : s.across) {
      of_source.scatter_add_(2, s.places(y, x),
                             (incoming * y.weight * x.weight).where(y.inside & x.inside, 0));
      if (s.p.mode == Mode::nearest) continue;
      const Tensor pull = (incoming * s.values(y, x)).sum(1, /*keepdim=*/true);
      of_u += pull * y.weight * x.slope;
      of_v += pull * y.slope * x.weight;
    }
  }
  const Tensor of_sums = at::stack({of_u, of_v, -(of_u * s.u + of_v * s.v)}, 3) / s.w.unsqueeze(3);
  return {of_source, of_sums.where(s.finite.unsqueeze(3), 0).squeeze(1)};
}

}  // namespace jitney::warp
