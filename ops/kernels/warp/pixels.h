// How each pixel type is stored, and converted to and from the floats that filters compute with.
// `Bits` holds one stored value per lane, zero-extended.
#pragma once

#include "ops/kernels/isa/simd.h"

namespace jitney::JITNEY_ISA {

template <class T>
struct WordPixel {
  using Stored = T;
  using Bits = U32;
  using Real = float;
};

template <class T>
struct IntegerPixel : WordPixel<T> {
  static JITNEY_INLINE F32 decode(U32 bits) { return convert<float>(bits_as<I32>(bits)); }
  static JITNEY_INLINE U32 encode(F32 value) {
    constexpr T kLargest = static_cast<T>(-1);
    return bits_as<U32>(round_to_int(min(max(value, F32{}), splat<F32>(kLargest))));
  }
};
using Uint8 = IntegerPixel<uint8_t>;
using Uint16 = IntegerPixel<uint16_t>;

struct Float32 : WordPixel<uint32_t> {
  static JITNEY_INLINE F32 decode(U32 bits) { return bits_as<F32>(bits); }
  static JITNEY_INLINE U32 encode(F32 value) { return bits_as<U32>(value); }
};

struct BFloat16 : WordPixel<uint16_t> {
  static JITNEY_INLINE F32 decode(U32 bits) { return bits_as<F32>(bits << 16); }
  static JITNEY_INLINE U32 encode(F32 value) {
    const U32 bits = bits_as<U32>(value);
    const U32 rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    return (bits & 0x7FFFFFFF) > 0x7F800000 ? splat<U32>(0x7FC0) : rounded;
  }
};

struct Float16 : WordPixel<uint16_t> {
#ifdef __AVX2__
  using Packed = Vec<long long, kLanes / 4>;
  static JITNEY_INLINE F32 decode(U32 bits) {
    return JITNEY_MM(cvtph_ps)(bits_as<Packed>(narrow<uint16_t>(bits)));
  }
  static JITNEY_INLINE U32 encode(F32 value) {
    return bits_as<U32>(
        JITNEY_MM(cvtepu16_epi32)(JITNEY_MM(cvtps_ph)(value, _MM_FROUND_TO_NEAREST_INT)));
  }
#else
  static constexpr uint32_t kExponentShift = (127 - 15) << 23;
  static JITNEY_INLINE F32 decode(U32 bits) {
    const U32 magnitude = bits & 0x7FFF;
    const U32 subnormal = bits_as<U32>(convert<float>(bits_as<I32>(magnitude)) * 0x1p-24F);
    const U32 normal = (magnitude << 13) + kExponentShift;
    const U32 result = magnitude < 0x400    ? subnormal
                       : magnitude < 0x7C00 ? normal
                                            : normal + kExponentShift;
    return bits_as<F32>(result | ((bits & 0x8000) << 16));
  }
  static JITNEY_INLINE U32 encode(F32 value) {
    const U32 magnitude = bits_as<U32>(value) & 0x7FFFFFFF;
    // One ulp of 0.5F equals the smallest subnormal float16, so the addition does the rounding.
    const U32 subnormal = bits_as<U32>(bits_as<F32>(magnitude) + 0.5F) - bits_as<uint32_t>(0.5F);
    const U32 normal = (magnitude - kExponentShift + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
    const U32 number =
        bits_as<F32>(magnitude) < 0x1p-14F ? subnormal : min(normal, splat<U32>(0x7C00));
    return (magnitude > 0x7F800000 ? splat<U32>(0x7E00) : number) |
           (bits_as<U32>(value) >> 31 << 15);
  }
#endif
};

struct Float64 {
  using Stored = uint64_t;
  using Bits = Vec<uint64_t, kLanes>;
  using Real = double;
  static JITNEY_INLINE Vec<double, kLanes> decode(Bits bits) {
    return bits_as<Vec<double, kLanes>>(bits);
  }
  static JITNEY_INLINE Bits encode(Vec<double, kLanes> value) { return bits_as<Bits>(value); }
};

template <class Pixel>
using Reals = Vec<typename Pixel::Real, kLanes>;

}  // namespace jitney::JITNEY_ISA
