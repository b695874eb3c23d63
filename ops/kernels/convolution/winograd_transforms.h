// The one-dimensional transforms of Winograd's F(4, 3). They interpolate at 0, ±kNear, ±kFar and
// infinity, which rounds several times less than the usual ±1 and ±2.
#pragma once

#include "ops/kernels/isa/simd.h"

namespace jitney::JITNEY_ISA::winograd {

constexpr int kIn = 6, kOut = 4;
constexpr float kNear = 0.625F, kFar = 1.5F;
constexpr float kPointValues[] = {0, kNear, -kNear, kFar, -kFar};

JITNEY_INLINE F32 scaled(float factor, F32 x, F32 plus) { return fma(splat<F32>(factor), x, plus); }

// Calls put(point, value) for the six points.
template <class F>
JITNEY_INLINE void transform_inputs(const F32 (&d)[kIn], const F& put) {
  constexpr float kProduct = kNear * kNear * kFar * kFar;
  constexpr float kSum = kNear * kNear + kFar * kFar;
  const auto pair = [&](int at, float point, float other) JITNEY_LAMBDA {
    const F32 even = scaled(-other * other, d[2], d[4]);
    const F32 odd = scaled(-other * other, d[1], d[3]);
    put(at, scaled(point, odd, even));
    put(at + 1, scaled(-point, odd, even));
  };
  put(0, scaled(kProduct, d[0], scaled(-kSum, d[2], d[4])));
  pair(1, kNear, kFar);
  pair(3, kFar, kNear);
  put(5, scaled(kProduct, d[1], scaled(-kSum, d[3], d[5])));
}

// Row i evaluates three taps as a polynomial at point i, over that point's Lagrange denominator.
struct WeightMatrix {
  float rows[kIn][3] = {};

  consteval WeightMatrix() {
    const float* points = kPointValues;
    for (int i = 0; i < kIn - 1; ++i) {
      double value = 1;
      for (int j = 0; j < kIn - 1; ++j) value /= i == j ? 1 : points[i] - points[j];
      for (int power = 0; power < 3; ++power, value *= points[i]) {
        rows[i][power] = static_cast<float>(value);
      }
    }
    rows[kIn - 1][2] = 1;
  }
};
constexpr WeightMatrix kWeightMatrix;

template <class F>
JITNEY_INLINE void transform_weights(const F32 (&g)[3], const F& put) {
  const auto pair = [&](int at) JITNEY_LAMBDA {
    const float* row = kWeightMatrix.rows[at];
    const F32 even = scaled(row[2], g[2], row[0] * g[0]);
    put(at, scaled(row[1], g[1], even));
    put(at + 1, scaled(-row[1], g[1], even));
  };
  put(0, kWeightMatrix.rows[0][0] * g[0]);
  pair(1);
  pair(3);
  put(5, g[2]);
}

// Calls put(output, value) for the four outputs.
template <class F>
JITNEY_INLINE void transform_sums(const F32 (&m)[kIn], const F& put) {
  const F32 near_even = m[1] + m[2];
  const F32 near_odd = m[1] - m[2];
  const F32 far_even = m[3] + m[4];
  const F32 far_odd = m[3] - m[4];
  put(0, m[0] + near_even + far_even);
  put(1, scaled(kNear, near_odd, kFar * far_odd));
  put(2, scaled(kNear * kNear, near_even, kFar * kFar * far_even));
  put(3, scaled(kNear * kNear * kNear, near_odd, scaled(kFar * kFar * kFar, far_odd, m[5])));
}

}  // namespace jitney::JITNEY_ISA::winograd
