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

JITNEY_INLINE F32 hardswish(F32 x) {
  return x * (min(max(x + 3.0F, F32{}), splat<F32>(6.0F)) * (1.0F / 6));
}

template <class V>
JITNEY_INLINE V elu(V x) {
  return x > 0 ? x : expm1(x);
}

// e^x over the whole range of floats: it overflows to infinity, and fades through the subnormals.
JITNEY_INLINE F32 exp_full_range(F32 x) {
  const auto c = [](float value) JITNEY_LAMBDA { return splat<F32>(value); };
  const I32 is_extreme = max(x, -x) > 80.0F;
  if (!any(is_extreme)) [[likely]] {
    const auto [power, rest] = exponential(x);
    return fma(power, rest, power);
  }
  const auto [power, rest] = exponential(is_extreme ? x * c(0.5F) : x);
  const F32 value = x < -105.0F ? F32{} : fma(power, rest, power);
  return is_extreme ? value * value : value;
}

JITNEY_INLINE F32 tanh(F32 x) {
  const F32 e = expm1(min(x + x, splat<F32>(20.0F)));
  return e / (e + 2.0F);
}

// x tanh(log(1 + e^x)), with the logarithm cancelled.
JITNEY_INLINE F32 mish(F32 x) {
  const F32 e = exp(min(x, splat<F32>(20.0F)));
  const F32 n = e * (e + 2.0F);
  return x * (n / (n + 2.0F));
}

JITNEY_INLINE F32 hardsigmoid(F32 x) { return min(max(x + 3.0F, F32{}), splat<F32>(6.0F)) / 6.0F; }

JITNEY_INLINE F32 sqrt(F32 x) {
#ifdef __AVX2__
  return JITNEY_MM(sqrt_ps)(x);
#else
  return from_lanes<F32>([&](int i) JITNEY_LAMBDA { return __builtin_sqrtf(x[i]); });
#endif
}

JITNEY_INLINE F32 abs(F32 x) { return bits_as<F32>(bits_as<I32>(x) & INT32_MAX); }

// The polynomial with these coefficients, from the constant on.
template <class... Rest>
JITNEY_INLINE F32 polynomial(F32 x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat<F32>(first);
  } else {
    return fma(polynomial(x, rest...), x, splat<F32>(first));
  }
}

// 2^(x * factor), for a product from -126 to 128.4, where it is infinite. The coefficients here and
// below are minimax fits.
JITNEY_INLINE F32 exp2_of_product(F32 x, F32 factor) {
  const F32 biased = fma(x, factor, splat<F32>(kRoundingBias + 127));
  const F32 r = fma(x, factor, (kRoundingBias + 127) - biased);
  return bits_as<F32>(bits_as<U32>(biased) << 23) * polynomial(r, 1, 0.693146978F, 0.240222421F,
                                                               0.0555073365F, 0.00967151417F,
                                                               0.00132647716F);
}

// A quicker exp() for x <= 0.
JITNEY_INLINE F32 exp_of_negative(F32 x) {
  return x < -80.0F ? F32{} : exp2_of_product(x, splat<F32>(1.44269504F));
}

// 1 + e^-x, which is infinite for a very negative x.
JITNEY_INLINE F32 one_plus_exp_of_minus(F32 x) {
  // Without a fused multiply-add, exp2_of_product() would round a large product.
  if constexpr (kIsa == cpu::Isa::generic) return 1.0F + exp_full_range(-x);
  x = min(max(x, splat<F32>(-89.0F)), splat<F32>(80.0F));
  return 1.0F + exp2_of_product(x, splat<F32>(-1.44269504F));
}

// x / d for d >= 1, to within 2 ulp. Intel's divider is no faster for AVX-512 than for AVX2.
JITNEY_INLINE F32 quick_quotient(F32 x, F32 d) {
#ifdef __AVX512F__
  const F32 estimate = _mm512_rcp14_ps(d);
  const F32 one = splat<F32>(1);
  // The error is NaN if d is infinite, and min() then replaces it.
  return x * fma(estimate, min(one, fma(-d, estimate, one)), estimate);
#else
  return x / d;
#endif
}

JITNEY_INLINE F32 sigmoid(F32 x) { return quick_quotient(splat<F32>(1), one_plus_exp_of_minus(x)); }

JITNEY_INLINE F32 silu(F32 x) { return quick_quotient(x, one_plus_exp_of_minus(x)); }

JITNEY_INLINE F32 gelu_tanh(F32 x) {
  return quick_quotient(x,
                        one_plus_exp_of_minus(x * polynomial(x * x, 1.59576912F, 0.0713548163F)));
}

// erfc(a / sqrt(2)) for a >= 0, to within 3e-7.
JITNEY_INLINE F32 two_sided_tail(F32 a) {
  const F32 slope = polynomial(a, -1.15111067F, -0.459148579F, -0.0527038746F, 0.00738909118F,
                               -0.000397676498F, -7.61935029e-5F, 1.62622139e-5F, -9.40127322e-7F);
  return a > 6.0F ? F32{} : exp2_of_product(a, slope);
}

// x Φ(x)
JITNEY_INLINE F32 gelu(F32 x) {
  const F32 tail = two_sided_tail(abs(x)) * 0.5F;
  return x * (x > 0 ? 1.0F - tail : tail);
}

JITNEY_INLINE F32 erf(F32 x) {
  const F32 small = x * polynomial(x * x, 1.12837902F, -0.376107762F, 0.112460763F, -0.0244011977F);
  const F32 large = 1.0F - two_sided_tail(abs(x) * 1.41421356F);
  return abs(x) < 0.5F ? small : x < 0 ? -large : large;
}

}  // namespace jitney::JITNEY_ISA
