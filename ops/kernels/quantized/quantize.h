// Quantizes activations symmetrically to 8 bits: scale = max|x| / 127, and code = round(x * (127 /
// max|x|)) with ties to even. Values that share a scale with a NaN or an infinity get zero codes
// and a NaN scale.
#pragma once

#include "ops/kernels/isa/simd.h"

namespace jitney::JITNEY_ISA {

// Magnitudes are compared as integers, where NaN and infinity are larger than any number.
JITNEY_INLINE I32 magnitude(F32 x) { return bits_as<I32>(x) & INT32_MAX; }

inline int32_t largest_magnitude(const float* x, int64_t count) {
  I32 largest{};
  for (int64_t i = 0; i < count; i += kLanes) {
    largest = max(largest, magnitude(load<F32>(x + i, count - i)));
  }
  return max_lane(largest);
}

// The scale for a largest magnitude. Each lane may have its own.
struct Quantizer {
  I32 finite;
  F32 scale, inverse;

  JITNEY_INLINE explicit Quantizer(I32 largest)
      : finite(largest < 0x7F800000),
        scale(finite ? bits_as<F32>(largest) / 127.0F : splat<F32>(__builtin_nanf(""))),
        inverse(127.0F / max(bits_as<F32>(largest), splat<F32>(0x1p-120F))) {}

  // Broadcasts lane `i` to all lanes.
  [[nodiscard]] JITNEY_INLINE Quantizer lane(int64_t i) const {
    Quantizer one = *this;
    one.finite = splat<I32>(finite[i]);
    one.scale = splat<F32>(scale[i]);
    one.inverse = splat<F32>(inverse[i]);
    return one;
  }

  [[nodiscard]] JITNEY_INLINE I32 quantize(F32 x) const {
    return round_to_int(finite ? x * inverse : F32{});
  }
};

// Writes exactly `count` codes.
JITNEY_INLINE void quantize_values(const float* x, int64_t count, const Quantizer& quantizer,
                                   int8_t* codes) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const I32 rounded = quantizer.quantize(load<F32>(x + i, count - i));
    store(codes + i, narrow<int8_t>(bits_as<U32>(rounded)), count - i);
  }
}

// Quantizes each `group` consecutive values with their own scale, and calls done(first, scale) for
// each group. kLanes groups are handled together, so that one vector division gives all their
// scales and its latency is hidden.
template <class F>
JITNEY_INLINE void quantize_groups(const float* x, int64_t count, int64_t group, int8_t* codes,
                                   const F& done) {
  for (int64_t first = 0; first < count; first += kLanes * group) {
    const int64_t end = min(first + kLanes * group, count);
    int32_t largest[kLanes] = {};
    for (int64_t k = first, i = 0; k < end; k += group, ++i) {
      largest[i] = largest_magnitude(x + k, min(group, count - k));
    }
    const Quantizer quantizers(load<I32>(largest));
    for (int64_t k = first, i = 0; k < end; k += group, ++i) {
      quantize_values(x + k, min(group, count - k), quantizers.lane(i), codes + k);
    }
    for (int64_t k = first, i = 0; k < end; k += group, ++i) done(k, quantizers.scale[i]);
  }
}

// `count` is a multiple of 32.
JITNEY_INLINE int32_t sum_codes(const int8_t* codes, int64_t count) {
#ifdef __AVX2__
  __m256i sums{};
  for (int64_t i = 0; i < count; i += 32) {
    sums += _mm256_sad_epu8(load<__m256i>(codes + i) ^ _mm256_set1_epi8(-128), __m256i{});
  }
  return static_cast<int32_t>(sum_lanes(bits_as<Vec<int64_t, 4>>(sums)) - 128 * count);
#else
  int32_t sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += codes[i];
  return sum;
#endif
}

}  // namespace jitney::JITNEY_ISA
