// Computes the source coordinates of a span: consecutive destination pixels in one row.
#pragma once

#include "ops/kernels/isa/simd.h"
#include "ops/kernels/warp/kernel.h"

namespace jitney::JITNEY_ISA {

constexpr int kSpanPixels = 256;

// The hardware prefetcher cannot predict a slanted path through the source, so samplers prefetch
// the source of the pixels this many destination rows below.
constexpr int kPrefetchRows = 12;

// The value of x that marks a pixel whose source coordinates are not finite.
constexpr int32_t kNonFiniteX = INT32_MIN;

// The arrays hold valid entries past `count`, up to a whole vector.
template <class Filter>
struct Span {
  alignas(64) int32_t x[kSpanPixels], y[kSpanPixels];  // The first tap.
  alignas(64) Filter::Fraction fx[kSpanPixels], fy[kSpanPixels];
  // The first tap's offset in elements. Valid only if the tap is inside the image, and the image's
  // offsets fit in 32 bits.
  alignas(64) uint32_t offset[kSpanPixels];
  int count;
  int64_t prefetch_offset;  // The approximate change in `offset` after kPrefetchRows rows.
  // The largest x and y in each lane. Unsigned, so that a negative coordinate exceeds any size.
  U32 max_x, max_y;
};

template <class Filter>
class Locator {
 public:
  Locator(const warp::Problem& problem, const warp::Matrix& map) : problem_(problem), m_(map.m) {}

  // `stride_x` is the source's stride. It is a std::integral_constant if known at compile time.
  template <class Stride>
  JITNEY_INLINE void locate(int64_t x, int64_t y, int count, Stride stride_x,
                            Span<Filter>& span) const {
    span.count = count;
    if constexpr (std::is_same_v<typename Filter::Pixel::Real, float>) {
      if (locate_from_anchor(x, y, stride_x, span)) [[likely]] {
        return;
      }
    }
    locate_in_double(x, y, span);
  }

 private:
  // A float cannot hold a coordinate in a large image to a useful fraction of a pixel. So the
  // span's middle pixel, the anchor, is located in double, and the other pixels in float relative
  // to it:
  //   u(t) = u(0) + t a / (1 + t g), exactly.
  // Returns false near the horizon and under strong downscaling, where those distances grow large.
  template <class Stride>
  JITNEY_INLINE bool locate_from_anchor(int64_t x, int64_t y, Stride stride_x,
                                        Span<Filter>& span) const {
    // Rounds to 16 on every instruction set, so that all of them choose the same anchor.
    const int half = static_cast<int>(round_up(span.count, 16)) / 2;
    const auto xd = static_cast<double>(x + half);
    const auto yd = static_cast<double>(y);
    const double w = m_[6] * xd + (m_[7] * yd + m_[8]);
    const double u = (m_[0] * xd + (m_[1] * yd + m_[2])) / w;
    const double v = (m_[3] * xd + (m_[4] * yd + m_[5])) / w;
    const double g = m_[6] / w;
    const double a = m_[0] / w - g * u;
    const double b = m_[3] / w - g * v;
    const auto abs = [](double value) JITNEY_LAMBDA { return __builtin_fabs(value); };
    if (!(abs(g) * half < 0.5 && (abs(a) + abs(b)) * half < 2048 && abs(u) + abs(v) < 0x1p29)) {
      return false;
    }

    const auto drift = [&](double along_y, double at) JITNEY_LAMBDA {
      const double pixels = kPrefetchRows * (along_y - m_[7] * at) / w;
      return abs(pixels) < 4096 ? static_cast<int64_t>(pixels) : 0;
    };
    span.prefetch_offset = (drift(m_[4], v) + Filter::kTaps / 2) * problem_.source.stride_y +
                           drift(m_[1], u) * stride_x;

    // An even base keeps ties rounding to even.
    const int32_t base_x = static_cast<int32_t>(u) & ~1;
    const int32_t base_y = static_cast<int32_t>(v) & ~1;
    const auto scaled = [](double value) JITNEY_LAMBDA {
      return splat<F32>(static_cast<float>(value * Filter::kUnitsPerPixel));
    };
    const F32 u0 = scaled(u - base_x);
    const F32 v0 = scaled(v - base_y);
    const F32 du = scaled(a);
    const F32 dv = scaled(b);
    const F32 dw = splat<F32>(static_cast<float>(g));
    const auto stride_y = static_cast<uint32_t>(problem_.source.stride_y);
    const int count = span.count;
    F32 t = iota<F32>() - static_cast<float>(half);
    U32 max_x{};
    U32 max_y{};
    for (int i = 0; i < count; i += kLanes, t += kLanes) {
      const F32 distance = t / fma(t, dw, splat<F32>(1));
      I32 whole_x;
      I32 whole_y;
      Vec<typename Filter::Fraction> fx;
      Vec<typename Filter::Fraction> fy;
      Filter::split(fma(distance, du, u0), whole_x, fx);
      Filter::split(fma(distance, dv, v0), whole_y, fy);
      const U32 tap_x = bits_as<U32>(whole_x + (base_x + Filter::kFirstTap));
      const U32 tap_y = bits_as<U32>(whole_y + (base_y + Filter::kFirstTap));
      max_x = max(max_x, tap_x);
      max_y = max(max_y, tap_y);
      store(span.x + i, tap_x);
      store(span.y + i, tap_y);
      store(span.offset + i, tap_y * stride_y + tap_x * static_cast<uint32_t>(stride_x));
      if constexpr (Filter::kTaps > 1) {
        store(span.fx + i, fx);
        store(span.fy + i, fy);
      }
    }
    span.max_x = max_x;
    span.max_y = max_y;
    return true;
  }

  __attribute__((noinline)) void locate_in_double(int64_t x, int64_t y, Span<Filter>& span) const {
    const warp::ConstImages& source = problem_.source;
    const auto yd = static_cast<double>(y);
    for (int i = 0; i < round_up(span.count, kLanes); ++i) {
      const auto xd = static_cast<double>(x + i);
      const double w = m_[6] * xd + (m_[7] * yd + m_[8]);
      const double u = (m_[0] * xd + (m_[1] * yd + m_[2])) / w;
      const double v = (m_[3] * xd + (m_[4] * yd + m_[5])) / w;
      if (__builtin_isfinite(u) != 0 && __builtin_isfinite(v) != 0) {
        Filter::split(warp::reduce_coordinate(u, source.width, problem_.border), span.x[i],
                      span.fx[i]);
        Filter::split(warp::reduce_coordinate(v, source.height, problem_.border), span.y[i],
                      span.fy[i]);
        span.x[i] += Filter::kFirstTap;
        span.y[i] += Filter::kFirstTap;
      } else {
        span.x[i] = kNonFiniteX;
        span.y[i] = 0;
        span.fx[i] = span.fy[i] = 0;
      }
      span.offset[i] = static_cast<uint32_t>(span.y[i]) * static_cast<uint32_t>(source.stride_y) +
                       static_cast<uint32_t>(span.x[i]) * static_cast<uint32_t>(source.stride_x);
    }
    span.prefetch_offset = 0;
    span.max_x = span.max_y = splat<U32>(UINT32_MAX);  // Unknown, so each vector is checked.
  }

  const warp::Problem& problem_;
  const double* m_;
};

}  // namespace jitney::JITNEY_ISA
