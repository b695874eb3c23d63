// SIMD vectors for the instruction set that is being compiled, built on the compiler's vector
// extensions. Intrinsics appear only where the compiler would not choose the instruction itself.
//
// Everything that a kernel defines lives in namespace jitney::JITNEY_ISA, so that no two
// instruction sets share a symbol.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "ops/kernels/isa/isa.h"
#include "ops/kernels/isa/sizes.h"

#define JITNEY_INLINE inline __attribute__((always_inline))
#define JITNEY_LAMBDA __attribute__((always_inline))
#define JITNEY_UNROLL _Pragma("GCC unroll 32")

// JITNEY_MM(add_ps) is _mm512_add_ps or _mm256_add_ps, whichever has the native width.
#ifdef __AVX512F__
#define JITNEY_MM(name) _mm512_##name
#elif defined(__AVX2__)
#define JITNEY_MM(name) _mm256_##name
#endif

namespace jitney::JITNEY_ISA {

constexpr cpu::Isa kIsa = cpu::Isa::JITNEY_ISA;
// Float kernels have no build of their own for VNNI.
constexpr cpu::Isa kFloatIsa = kIsa > cpu::Isa::avx512 ? cpu::Isa::avx512 : kIsa;
constexpr int kVectorBytes = kIsa >= cpu::Isa::avx512 ? 64 : kIsa == cpu::Isa::avx2 ? 32 : 16;
constexpr int kRegisters = kIsa >= cpu::Isa::avx512 ? 32 : 16;

template <class T>
constexpr int kLanesOf = kVectorBytes / static_cast<int>(sizeof(T));
constexpr int kLanes = kLanesOf<float>;

template <class T, int N>
struct VectorType {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from a dependent alias.
  typedef T Type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = kLanesOf<T>>
using Vec = VectorType<T, N>::Type;

// Native-width vectors, named by their element type.
using F32 = Vec<float>;
using I32 = Vec<int32_t>;
using U32 = Vec<uint32_t>;
using I16 = Vec<int16_t>;
using U16 = Vec<uint16_t>;
using I8 = Vec<int8_t>;
using U8 = Vec<uint8_t>;
using Raw = Vec<long long>;  // The argument type of integer intrinsics.

template <class V>
using Lane = std::remove_cvref_t<decltype(V{}[0])>;
template <class V>
constexpr int kSize = sizeof(V) / sizeof(Lane<V>);

// Calls body(integral_constant<int, i>) for i in [0, N).
template <int N, class F>
JITNEY_INLINE void unrolled(const F& body) {
  [&]<int... I>(std::integer_sequence<int, I...>) JITNEY_LAMBDA {
    (body(std::integral_constant<int, I>{}), ...);
  }(std::make_integer_sequence<int, N>{});
}

// Turns a run-time value in [First, Last] into a compile-time constant: calls
// body(integral_constant<int, value>).
template <int First, int Last, class F>
JITNEY_INLINE void with_constant(int64_t value, const F& body) {
  if constexpr (First < Last) {
    if (value != Last) return with_constant<First, Last - 1>(value, body);
  }
  body(std::integral_constant<int, Last>{});
}

// min and max take scalars or vectors. If either argument is NaN, they return `a`.
template <class V>
JITNEY_INLINE V min(V a, V b) {
#ifdef __AVX2__
  if constexpr (std::is_same_v<V, F32>) return JITNEY_MM(min_ps)(b, a);
#endif
  return b < a ? b : a;
}
template <class V>
JITNEY_INLINE V max(V a, V b) {
#ifdef __AVX2__
  if constexpr (std::is_same_v<V, F32>) return JITNEY_MM(max_ps)(b, a);
#endif
  return b > a ? b : a;
}

template <class To, class From>
JITNEY_INLINE To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

template <class T, class V>
JITNEY_INLINE Vec<T, kSize<V>> convert(V v) {
  return __builtin_convertvector(v, Vec<T, kSize<V>>);
}

template <class V>
JITNEY_INLINE V splat(Lane<V> value) {
  return value - V{};
}

// The vector whose lane i is lane(i).
template <class V, class F>
JITNEY_INLINE V from_lanes(const F& lane) {
  return [&]<int... I>(std::integer_sequence<int, I...>) JITNEY_LAMBDA {
    return V{static_cast<Lane<V>>(lane(I))...};
  }(std::make_integer_sequence<int, kSize<V>>{});
}

template <class V>
JITNEY_INLINE V iota() {
  return from_lanes<V>([](int i) { return i; });
}

// The vector whose lane i is lane Index(i) of a followed by b.
template <auto Index, int N = 0, class V>
JITNEY_INLINE auto shuffle(V a, V b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) JITNEY_LAMBDA {
    return __builtin_shufflevector(a, b, Index(I)...);
  }(std::make_integer_sequence<int, N == 0 ? kSize<V> : N>{});
}

template <class V>
JITNEY_INLINE auto low_half(V v) {
  return shuffle<[](int i) { return i; }, kSize<V> / 2>(v, v);
}
template <class V>
JITNEY_INLINE auto high_half(V v) {
  return shuffle<[](int i) { return i + kSize<V> / 2; }, kSize<V> / 2>(v, v);
}

template <class V>
JITNEY_INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}
template <class V>
JITNEY_INLINE void store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

// Forces a vector into a register at this point. In an unrolled loop the compiler would otherwise
// reload it for each use, or reorder a sum and spill its terms.
template <class V>
JITNEY_INLINE void pin([[maybe_unused]] V& v) {
#ifdef __AVX2__
  asm volatile("" : "+v"(v));
#endif
}

// An optimisation barrier: the compiler can assume nothing about this integer or pointer.
template <class T>
JITNEY_INLINE void hide(T& value) {
  asm volatile("" : "+r"(value));
}

// Prefetches base[elements], which may lie outside the array.
template <class T>
JITNEY_INLINE void prefetch(const T* base, int64_t elements) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): such a pointer may not be formed by addition.
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) +
                                                   static_cast<uintptr_t>(elements) * sizeof(T)));
}

// Masked load and store of the first `count` lanes; `count` may exceed the vector's size. Memory
// past those lanes is not accessed, and the load sets the other lanes to zero.
template <class V>
JITNEY_INLINE V load(const Lane<V>* from, int64_t count) {
  if (count >= kSize<V>) [[likely]] {
    return load<V>(from);
  }
  if constexpr (std::is_same_v<V, F32> || std::is_same_v<V, I32>) {
#ifdef __AVX512F__
    return bits_as<V>(_mm512_maskz_loadu_ps(static_cast<__mmask16>((1U << count) - 1), from));
#elif defined(__AVX2__)
    return bits_as<V>(_mm256_maskload_ps(reinterpret_cast<const float*>(from),
                                         bits_as<Raw>(iota<I32>() < static_cast<int32_t>(count))));
#endif
  }
  return from_lanes<V>([&](int i) JITNEY_LAMBDA { return i < count ? from[i] : Lane<V>{}; });
}
template <class V>
JITNEY_INLINE void store(Lane<V>* to, V v, int64_t count) {
  if (count >= kSize<V>) [[likely]] {
    return store(to, v);
  }
#ifdef __AVX512F__
  if constexpr (sizeof(V) == 64 || sizeof(V) == 16) {
    const uint64_t bytes = (uint64_t{1} << (max<int64_t>(count, 0) * sizeof(Lane<V>))) - 1;
    if constexpr (sizeof(V) == 64) {
      return _mm512_mask_storeu_epi8(to, bytes, bits_as<Raw>(v));
    } else {
      return _mm_mask_storeu_epi8(to, static_cast<__mmask16>(bytes), bits_as<__m128i>(v));
    }
  }
#elif defined(__AVX2__)
  // Masked stores are slow on AMD's processors.
  if constexpr (std::is_same_v<V, F32>) {
    if (count <= 0) return;
    __m128 rest = _mm256_castps256_ps128(v);
    if ((count & 4) != 0) {
      _mm_storeu_ps(to, rest);
      rest = _mm256_extractf128_ps(v, 1);
      to += 4;
    }
    if ((count & 2) != 0) {
      std::memcpy(to, &rest, 2 * sizeof(float));
      rest = _mm_movehl_ps(rest, rest);
      to += 2;
    }
    if ((count & 1) != 0) *to = rest[0];
    return;
  }
#endif
  unrolled<kSize<V> - 1>([&](auto i) JITNEY_LAMBDA {
    if (i < count) to[i] = v[i()];
  });
}

// Reduces the lanes to one value with `combine`, which must accept both vectors and scalars.
template <class V, class F>
JITNEY_INLINE Lane<V> reduce(V v, const F& combine) {
  if constexpr (kSize<V> == 2) {
    return combine(v[0], v[1]);
  } else {
    return reduce(combine(low_half(v), high_half(v)), combine);
  }
}
template <class V>
JITNEY_INLINE Lane<V> sum_lanes(V v) {
  return reduce(v, [](auto a, auto b) JITNEY_LAMBDA { return a + b; });
}
template <class V>
JITNEY_INLINE Lane<V> max_lane(V v) {
  return reduce(v, [](auto a, auto b) JITNEY_LAMBDA { return max(a, b); });
}

// Whether any lane of a comparison's result is true.
JITNEY_INLINE bool any(I32 mask) {
#ifdef __AVX512F__
  return _mm512_test_epi32_mask(bits_as<Raw>(mask), bits_as<Raw>(mask)) != 0;
#elif defined(__AVX2__)
  return _mm256_movemask_ps(bits_as<F32>(mask)) != 0;
#else
  return reduce(mask, [](auto a, auto b) JITNEY_LAMBDA { return a | b; }) != 0;
#endif
}

// a * b + c. Fused, with one rounding, on AVX2 and above.
template <class V>
JITNEY_INLINE V fma(V a, V b, V c) {
#ifdef __AVX2__
  if constexpr (std::is_same_v<V, F32>) return JITNEY_MM(fmadd_ps)(a, b, c);
  if constexpr (std::is_same_v<V, Vec<double>>) return JITNEY_MM(fmadd_pd)(a, b, c);
#endif
  return a * b + c;
}

// Adding this to a float below 2^22 leaves the nearest integer in the low bits of the sum.
constexpr float kRoundingBias = 0x1.8p23F;

// Rounds to the nearest integer, ties to even. |v| must be below 2^31.
JITNEY_INLINE I32 round_to_int(F32 v) {
#ifdef __AVX2__
  return bits_as<I32>(JITNEY_MM(cvtps_epi32)(v));
#else
  const I32 sign = bits_as<I32>(v) & INT32_MIN;
  const F32 bias = bits_as<F32>(bits_as<I32>(splat<F32>(0x1p23F)) | sign);
  return convert<int32_t>(((v < 0x1p23F) & (v > -0x1p23F)) ? (v + bias) - bias : v);
#endif
}

// |v| must be below 2^31.
JITNEY_INLINE F32 floor(F32 v) {
#ifdef __AVX512F__
  return _mm512_roundscale_ps(v, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
#elif defined(__AVX2__)
  return _mm256_floor_ps(v);
#else
  const F32 truncated = convert<float>(convert<int32_t>(v));
  return truncated > v ? truncated - 1.0F : truncated;
#endif
}

// Lane i is a[2i] * b[2i] + a[2i+1] * b[2i+1].
JITNEY_INLINE I32 multiply_add_pairs(I16 a, I16 b) {
#ifdef __AVX2__
  return bits_as<I32>(JITNEY_MM(madd_epi16)(bits_as<Raw>(a), bits_as<Raw>(b)));
#else
  const auto low = [](I16 v) JITNEY_LAMBDA { return bits_as<I32>(bits_as<U32>(v) << 16) >> 16; };
  return low(a) * low(b) + (bits_as<I32>(a) >> 16) * (bits_as<I32>(b) >> 16);
#endif
}

// The high 16 bits of each product.
JITNEY_INLINE U16 multiply_high(U16 a, U16 b) {
#ifdef __AVX2__
  return bits_as<U16>(JITNEY_MM(mulhi_epu16)(bits_as<Raw>(a), bits_as<Raw>(b)));
#else
  return convert<uint16_t>((convert<uint32_t>(a) * convert<uint32_t>(b)) >> 16);
#endif
}

// Permutes the bytes of each 32-bit lane: byte k of the result is byte Bk, or zero if Bk is -1.
template <int B0, int B1, int B2, int B3>
JITNEY_INLINE U32 pick_bytes(U32 words) {
#ifdef __AVX2__
  const I8 control = from_lanes<I8>([](int i) JITNEY_LAMBDA {
    const int byte = i % 4 == 0 ? B0 : i % 4 == 1 ? B1 : i % 4 == 2 ? B2 : B3;
    return byte < 0 ? -1 : i % 16 / 4 * 4 + byte;
  });
  return bits_as<U32>(JITNEY_MM(shuffle_epi8)(bits_as<Raw>(words), bits_as<Raw>(control)));
#else
  const auto move = [&](int from, int to) JITNEY_LAMBDA {
    return from < 0 ? U32{} : ((words >> (8 * from)) & 0xFF) << (8 * to);
  };
  return move(B0, 0) | move(B1, 1) | move(B2, 2) | move(B3, 3);
#endif
}

// Truncates each 32-bit lane to a T.
template <class T>
JITNEY_INLINE Vec<T, kLanes> narrow(U32 words) {
#ifdef __AVX512F__
  // GCC 12 would compile convert<T> to one move per lane.
  if constexpr (sizeof(T) == 1)
    return bits_as<Vec<T, kLanes>>(_mm512_cvtepi32_epi8(bits_as<Raw>(words)));
  if constexpr (sizeof(T) == 2)
    return bits_as<Vec<T, kLanes>>(_mm512_cvtepi32_epi16(bits_as<Raw>(words)));
#elif defined(__AVX2__)
  if constexpr (sizeof(T) < 4) {
    const I8 control = from_lanes<I8>([](int i) JITNEY_LAMBDA {
      constexpr int kBytes = sizeof(T);
      return i % (4 * kBytes) / kBytes * 4 + i % kBytes;
    });
    const __m256i halves = _mm256_shuffle_epi8(bits_as<Raw>(words), bits_as<Raw>(control));
    const __m128i low = _mm256_castsi256_si128(halves);
    const __m128i high = _mm256_extracti128_si256(halves, 1);
    const __m128i both =
        sizeof(T) == 1 ? _mm_unpacklo_epi32(low, high) : _mm_unpacklo_epi64(low, high);
    return load<Vec<T, kLanes>>(&both);
  }
#endif
  return convert<T>(words);
}

}  // namespace jitney::JITNEY_ISA
