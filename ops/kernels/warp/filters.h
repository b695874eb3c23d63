// Interpolation filters. A tap is a source pixel that contributes to a sample. A filter splits a
// coordinate into a first tap and a fraction, and blends kTaps x kTaps taps, which it reads as
// Pixel::Bits from window.tap(row, column).
//
// A sample that falls exactly on a pixel centre ignores its neighbours, even if they are NaN.
#pragma once

#include "ops/kernels/warp/kernel.h"
#include "ops/kernels/warp/pixels.h"

namespace jitney::JITNEY_ISA {

// Splits a coordinate into its floor and its fractional part.
template <class P, int Taps>
struct FloorSplit {
  using Pixel = P;
  using Fraction = Pixel::Real;
  static constexpr int kTaps = Taps;
  static constexpr int kFirstTap = 1 - Taps / 2;  // Relative to the floor.
  // The scale of the vector split's argument.
  static constexpr float kUnitsPerPixel = 1;

  static JITNEY_INLINE void split(F32 at, I32& whole, F32& fraction) {
    const F32 below = floor(at);
    whole = convert<int32_t>(below);
    fraction = at - below;
  }
  static JITNEY_INLINE void split(double at, int32_t& whole, Fraction& fraction) {
    const double below = __builtin_floor(at);
    whole = static_cast<int32_t>(below);
    fraction = static_cast<Fraction>(at - below);
  }
};

// Ties go to the even pixel, as in OpenCV.
template <class P>
struct Nearest {
  using Pixel = P;
  using Fraction = Pixel::Real;
  static constexpr int kTaps = 1;
  static constexpr int kFirstTap = 0;
  static constexpr float kUnitsPerPixel = 1;

  static JITNEY_INLINE void split(F32 at, I32& whole, F32& fraction) {
    whole = round_to_int(at);
    fraction = F32{};
  }
  static JITNEY_INLINE void split(double at, int32_t& whole, Fraction& fraction) {
    whole = static_cast<int32_t>(__builtin_rint(at));
    fraction = 0;
  }
  static JITNEY_INLINE void weights(Reals<Pixel>, Reals<Pixel>* weight) {
    weight[0] = splat<Reals<Pixel>>(1);
  }

  JITNEY_INLINE Nearest(Reals<Pixel>, Reals<Pixel>) {}
  template <class Window>
  JITNEY_INLINE Pixel::Bits operator()(const Window& window) const {
    return window.tap(0, 0);
  }
};

template <class Pixel>
struct Bilinear : FloorSplit<Pixel, 2> {
  using V = Reals<Pixel>;
  V fx, fy;

  static JITNEY_INLINE void weights(V f, V* weight) {
    weight[0] = 1 - f;
    weight[1] = f;
  }
  static JITNEY_INLINE void derivatives(V, V* derivative) {
    derivative[0] = splat<V>(-1);
    derivative[1] = splat<V>(1);
  }

  JITNEY_INLINE Bilinear(V x, V y) : fx(x), fy(y) {}
  template <class Window>
  JITNEY_INLINE Pixel::Bits operator()(const Window& window) const {
    const auto mix = [](V a, V b, V f) JITNEY_LAMBDA { return fma(f, f != 0 ? b - a : V{}, a); };
    const auto row = [&](int y) JITNEY_LAMBDA {
      return mix(Pixel::decode(window.tap(y, 0)), Pixel::decode(window.tap(y, 1)), fx);
    };
    return Pixel::encode(mix(row(0), row(1), fy));
  }
};

// For bytes, coordinates carry 16 fractional bits and the four weights sum to exactly 2^14.
// Before rounding, that is within 0.05 of a grey level of the exact value.
template <>
struct Bilinear<Uint8> {
  using Pixel = Uint8;
  using Fraction = int32_t;  // In the low 16 bits.
  static constexpr int kTaps = 2;
  static constexpr int kFirstTap = 0;
  static constexpr float kUnitsPerPixel = 65536;
  I16 top, bottom;  // Left and right weights, side by side.

  static JITNEY_INLINE void split(F32 at, I32& whole, I32& fraction) {
    fraction = round_to_int(at);
    whole = fraction >> 16;
  }
  static JITNEY_INLINE void split(double at, int32_t& whole, int32_t& fraction) {
    const auto fixed = static_cast<int64_t>(__builtin_rint(at * kUnitsPerPixel));
    whole = static_cast<int32_t>(fixed >> 16);
    fraction = static_cast<int32_t>(fixed & 0xFFFF);
  }

  JITNEY_INLINE Bilinear(I32 x, I32 y) {
    const auto duplicate = [](I32 f) JITNEY_LAMBDA {
      return bits_as<U16>(pick_bytes<0, 1, 0, 1>(bits_as<U32>(f)));
    };
    // (2^14 - f, f), by negating the first of (f, f) as ~f + 1.
    const U16 x_weights = ((duplicate(x) >> 2) ^ bits_as<U16>(splat<U32>(0xFFFF))) +
                          bits_as<U16>(splat<U32>((1 << 14) + 1));
    const U16 lower = multiply_high(x_weights, duplicate(y));
    top = bits_as<I16>(x_weights - lower);
    bottom = bits_as<I16>(lower);
  }
  template <class Window>
  JITNEY_INLINE U32 operator()(const Window& window) const {
    const I32 sum = multiply_add_pairs(window.byte_pair(0), top) +
                    multiply_add_pairs(window.byte_pair(1), bottom);
    return bits_as<U32>(sum + (1 << 13)) >> 14;
  }
};

template <class Pixel>
struct Bicubic : FloorSplit<Pixel, 4> {
  using V = Reals<Pixel>;
  static constexpr Pixel::Real kA = warp::kCubicA;
  V wx[4], wy[4], fx, fy;

  static JITNEY_INLINE void weights(V f, V* weight) {
    const V g = 1 - f;
    const V outer = kA * f * g;
    weight[0] = outer * g;
    weight[3] = outer * f;
    weight[1] = fma(fma(splat<V>(kA + 2), f, splat<V>(-kA - 3)), f * f, splat<V>(1));
    weight[2] = 1 - outer - weight[1];
  }
  static JITNEY_INLINE void derivatives(V f, V* derivative) {
    derivative[0] = kA * (1 - f) * (1 - 3 * f);
    derivative[3] = kA * f * (2 - 3 * f);
    derivative[1] = (3 * (kA + 2) * f - 2 * (kA + 3)) * f;
    derivative[2] = -(derivative[0] + derivative[1] + derivative[3]);
  }

  JITNEY_INLINE Bicubic(V x, V y) : fx(x), fy(y) {
    weights(x, wx);
    weights(y, wy);
  }
  template <class Window>
  JITNEY_INLINE Pixel::Bits operator()(const Window& window) const {
    const auto row = [&](int y) JITNEY_LAMBDA {
      const auto at = [&](int x) JITNEY_LAMBDA { return Pixel::decode(window.tap(y, x)); };
      return mix(at(0), at(1), at(2), at(3), wx, fx);
    };
    return Pixel::encode(mix(row(0), row(1), row(2), row(3), wy, fy));
  }

 private:
  static JITNEY_INLINE V mix(V a, V b, V c, V d, const V* w, V f) {
    const V sum = fma(d, w[3], fma(c, w[2], fma(b, w[1], a * w[0])));
    if constexpr (std::is_same_v<Pixel, Uint8> || std::is_same_v<Pixel, Uint16>) return sum;
    return f != 0 ? sum : b;
  }
};

}  // namespace jitney::JITNEY_ISA
