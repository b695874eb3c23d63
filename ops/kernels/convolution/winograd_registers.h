// The products of Winograd's algorithm for very few tiles, where storing the transformed weights
// would take longer than using them. They are made in registers instead, of which this needs 32.
#pragma once

#include "ops/kernels/convolution/winograd.h"
#include "ops/kernels/convolution/winograd_transforms.h"

namespace jitney::JITNEY_ISA::winograd {

// One row of six points, for one vector of outputs. Strides are in floats.
struct PointRow {
  int64_t row;
  int64_t channels;  // Whole vectors.
  const float* taps;
  int64_t tap_stride, channel_stride;
  const float* inputs;  // [channels / kLanes][tiles][6][kLanes]
  int64_t input_stride;
  float* sums;
  int64_t point_stride, tile_stride;
  bool accumulates;
  const float* ahead;  // Two cache lines are prefetched for each channel.
};

// The first and the last row of points each need only one row of the taps. The Lagrange
// denominators are left out of the weights, and applied to the sums.
template <int Tiles, bool IsOuterRow>
__attribute__((noinline)) void multiply_point_row(const PointRow& p) {
  const float point = kPointValues[p.row % (kIn - 1)];
  const int64_t stride = p.tap_stride;
  const float* taps = p.taps + (p.row == kIn - 1 ? 6 * stride : 0);
  const float* ahead = p.ahead;
  F32 sum[Tiles][kIn] = {};
  for (int64_t block = 0; block < p.channels / kLanes; ++block) {
    const float* inputs = p.inputs + block * p.input_stride;
    for (int lane = 0; lane < kLanes; ++lane, taps += p.channel_stride, ahead += 32) {
      __builtin_prefetch(ahead, 0, 2);
      __builtin_prefetch(ahead + 16, 0, 2);
      F32 g[3];
      unrolled<3>([&](auto x) JITNEY_LAMBDA {
        const auto tap = [&](int y)
                             JITNEY_LAMBDA { return load<F32>(taps + (3 * y + x) * stride); };
        g[x] = IsOuterRow ? tap(0) : scaled(point, scaled(point, tap(2), tap(1)), tap(0));
        pin(g[x]);
      });
      unrolled<kIn>([&](auto x) JITNEY_LAMBDA {
        constexpr float kPoint = kPointValues[x % (kIn - 1)];
        F32 weight = x == 0 ? g[0] : g[2];
        if constexpr (kPoint != 0) {
          weight = scaled(kPoint, g[1], scaled(kPoint * kPoint, g[2], g[0]));
        }
        unrolled<Tiles>([&](auto t) JITNEY_LAMBDA {
          F32& total = sum[t()][x()];
          total = fma(splat<F32>(inputs[(t * kIn + x) * kLanes]), weight, total);
        });
      });
      hide(++inputs);
    }
  }
  const auto denominator = [](int64_t i) JITNEY_LAMBDA {
    return kWeightMatrix.rows[i][i == kIn - 1 ? 2 : 0];
  };
  unrolled<Tiles * kIn>([&](auto i) JITNEY_LAMBDA {
    float* to = p.sums + i % kIn * p.point_stride + i / kIn * p.tile_stride;
    store(to, scaled(denominator(p.row) * denominator(i % kIn), sum[i / kIn][i % kIn],
                     p.accumulates ? load<F32>(to) : F32{}));
  });
}

JITNEY_INLINE void multiply_point_row(const PointRow& p, int64_t tiles) {
  with_constant<1, kernels::Winograd::kRegisterTiles>(tiles, [&](auto count) {
    const bool is_outer = p.row == 0 || p.row == kIn - 1;
    is_outer ? multiply_point_row<count(), true>(p) : multiply_point_row<count(), false>(p);
  });
}

}  // namespace jitney::JITNEY_ISA::winograd
