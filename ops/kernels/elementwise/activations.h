// Activation functions and exponentials on vectors. All of them propagate NaN.
#pragma once

#include "ops/kernels/isa/simd.h"

namespace jitney::JITNEY_ISA {

// e^x = power * (1 + rest), where power is a power of two. x is clamped to [-87, 87].
struct Exponential {
  F32 power, rest;
};

JITNEY_INLINE Exponential exponential(F32 x) {
  const auto c = [](float value) JITNEY_LAMBDA { return splat<F32>(value); };
  x = min(max(x, c(-87.0F)), c(87.0F));
  // x = n ln 2 + r, with ln 2 in two parts so that the first product is exact.
  const F32 biased = fma(x, c(1.44269504F), c(kRoundingBias + 127));
  const F32 n = biased - (kRoundingBias + 127);
  const F32 r = fma(n, c(-1.42860682e-6F), fma(n, c(-0.693145752F), x));
  // (e^r - 1 - r) / r^2, interpolated at Chebyshev nodes on |r| <= ln 2 / 2.
  F32 p = fma(c(1.39262029e-3F), r, c(8.36317307e-3F));
  p = fma(p, r, c(4.16665543e-2F));
  p = fma(p, r, c(1.66665770e-1F));
  p = fma(p, r, c(0.5F));
  return {bits_as<F32>(bits_as<U32>(biased) << 23), fma(p, r * r, r)};
}

// Returns zero below x = -80, since products with such small results would be slow denormals.
JITNEY_INLINE F32 exp(F32 x) {
  const auto [power, rest] = exponential(x);
  return x < -80.0F ? F32{} : fma(power, rest, power);
}

// e^x - 1, to about 2 ulp. Subtracting 1 before the last addition keeps tanh and ELU accurate near
// zero.
JITNEY_INLINE F32 expm1(F32 x) {
  const auto [power, rest] = exponential(x);
  return fma(power, rest, power - 1.0F);
}

JITNEY_INLINE Vec<double> expm1(Vec<double> x) {
  return from_lanes<Vec<double>>([&](int i) { return __builtin_expm1(min(x[i], 700.0)); });
}

// 1 + e^-x. Infinite for very negative x, so that the sigmoid is exactly zero there.
template <class V>
JITNEY_INLINE V sigmoid_denominator(V x) {
  constexpr Lane<V> kClosed = sizeof(Lane<V>) == 4 ? -80 : -700;
  return x < kClosed ? splat<V>(__builtin_inff()) : 2 + expm1(-x);
}

JITNEY_INLINE F32 silu(F32 x) { return x / sigmoid_denominator(x); }

JITNEY_INLINE F32 hardswish(F32 x) {
  return x * (min(max(x + 3.0F, F32{}), splat<F32>(6.0F)) * (1.0F / 6));
}

template <class V>
JITNEY_INLINE V elu(V x) {
  return x > 0 ? x : expm1(x);
}

// x Φ(x), using formula 7.1.26 of Abramowitz and Stegun, which gives erf to within 1.5e-7.
JITNEY_INLINE F32 gelu(F32 x) {
  const auto c = [](float value) JITNEY_LAMBDA { return splat<F32>(value); };
  const F32 t = 1.0F / fma(max(x, -x), c(0.3275911F * 0.70710678F), c(1.0F));
  F32 p = fma(c(1.061405429F / 2), t, c(-1.453152027F / 2));
  p = fma(p, t, c(1.421413741F / 2));
  p = fma(p, t, c(-0.284496736F / 2));
  p = fma(p, t, c(0.254829592F / 2));
  const F32 tail = p * t * (expm1(x * x * -0.5F) + 1.0F);
  return x * (x > 0 ? 1.0F - tail : tail);
}

JITNEY_INLINE F32 gelu_tanh(F32 x) {
  return x /
         sigmoid_denominator(x * fma(x * x, splat<F32>(0.0713548163F), splat<F32>(1.59576912F)));
}

}  // namespace jitney::JITNEY_ISA
