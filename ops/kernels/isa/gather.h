// Gathers a few consecutive 32-bit words from each of several addresses into vectors.
//
// These use plain loads and shuffles. Gather instructions fetch one word per address, and are
// slower than that on AMD and on Intel CPUs with the Downfall microcode.
#pragma once

#include "ops/kernels/isa/simd.h"

namespace jitney::JITNEY_ISA {

template <int N>
struct Words {
  U32 word[N];
};

// How many words gather<N> reads at each address: it loads four to get three.
constexpr int words_read(int words) { return words % 4 == 3 ? words + 1 : words; }

#ifdef __AVX2__
// Gathers N words, at most four, from each of eight addresses.
template <int N, class Address>
JITNEY_INLINE void gather_eight(const Address& address, __m256* out) {
  if constexpr (N == 1) {
    const auto at = [&](int i) JITNEY_LAMBDA { return _mm256_set1_ps(load<float>(address(i))); };
    const __m256 low = _mm256_blend_ps(_mm256_blend_ps(at(0), at(1), 0x02),
                                       _mm256_blend_ps(at(2), at(3), 0x08), 0x0C);
    const __m256 high = _mm256_blend_ps(_mm256_blend_ps(at(4), at(5), 0x20),
                                        _mm256_blend_ps(at(6), at(7), 0x80), 0xC0);
    out[0] = _mm256_blend_ps(low, high, 0xF0);
  } else if constexpr (N == 2) {
    const auto at = [&](int i) JITNEY_LAMBDA {
      return _mm256_castpd_ps(_mm256_set1_pd(load<double>(address(i))));
    };
    const auto four = [&](int i) JITNEY_LAMBDA {
      return _mm256_blend_ps(_mm256_blend_ps(at(i), at(i + 1), 0x0C),
                             _mm256_blend_ps(at(i + 4), at(i + 5), 0xC0), 0xF0);
    };
    const __m256 a = four(0);
    const __m256 b = four(2);
    out[0] = _mm256_shuffle_ps(a, b, 0x88);
    out[1] = _mm256_shuffle_ps(a, b, 0xDD);
  } else {
    const auto two = [&](int i) JITNEY_LAMBDA {
      return _mm256_set_m128(load<__m128>(address(i + 4)), load<__m128>(address(i)));
    };
    const __m256 r0 = two(0);
    const __m256 r1 = two(1);
    const __m256 r2 = two(2);
    const __m256 r3 = two(3);
    const __m256 low01 = _mm256_unpacklo_ps(r0, r1);
    const __m256 low23 = _mm256_unpacklo_ps(r2, r3);
    const __m256 high01 = _mm256_unpackhi_ps(r0, r1);
    const __m256 high23 = _mm256_unpackhi_ps(r2, r3);
    out[0] = _mm256_shuffle_ps(low01, low23, 0x44);
    out[1] = _mm256_shuffle_ps(low01, low23, 0xEE);
    out[2] = _mm256_shuffle_ps(high01, high23, 0x44);
    if constexpr (N == 4) out[3] = _mm256_shuffle_ps(high01, high23, 0xEE);
  }
}
#endif

// Lane i of word k is the k-th 32-bit word at address(i).
template <int N, class Address>
JITNEY_INLINE Words<N> gather(const Address& address) {
  Words<N> result;
  unrolled<(N + 3) / 4>([&](auto part) JITNEY_LAMBDA {
    constexpr int kFirst = 4 * part();
    constexpr int kCount = N - kFirst < 4 ? N - kFirst : 4;
    const auto at = [&](int lane) JITNEY_LAMBDA {
      return reinterpret_cast<const char*>(address(lane)) + 4 * kFirst;
    };
#ifdef __AVX2__
    __m256 low[kCount];
    gather_eight<kCount>(at, low);
#endif
#ifdef __AVX512F__
    __m256 high[kCount];
    gather_eight<kCount>([&](int lane) JITNEY_LAMBDA { return at(lane + 8); }, high);
#endif
    unrolled<kCount>([&](auto k) JITNEY_LAMBDA {
      result.word[kFirst + k] =
#ifdef __AVX512F__
          bits_as<U32>(_mm512_insertf32x8(_mm512_castps256_ps512(low[k]), high[k], 1));
#elif defined(__AVX2__)
          bits_as<U32>(low[k]);
#else
          from_lanes<U32>([&](int lane) JITNEY_LAMBDA { return load<uint32_t>(at(lane) + 4 * k); });
#endif
    });
  });
  return result;
}

// transpose() for three or four rows, such as the planes of an RGB image.
JITNEY_INLINE void transpose_four_rows(const float* from, int64_t from_stride, int64_t rows,
                                       int64_t columns, float* to, int64_t to_stride) {
  using V = Vec<float, 4>;
  int64_t c = 0;
  for (; c + 4 <= columns; c += 4) {
    const auto row = [&](int64_t r) JITNEY_LAMBDA { return load<V>(from + r * from_stride + c); };
    unrolled<4>([&](auto k) JITNEY_LAMBDA {
      constexpr int kHalf = k / 2 * 2, kPair = k % 2 * 2;
      const V upper =
          __builtin_shufflevector(row(0), row(1), kHalf, kHalf + 4, kHalf + 1, kHalf + 5);
      const V lower =
          __builtin_shufflevector(row(2), row(rows - 1), kHalf, kHalf + 4, kHalf + 1, kHalf + 5);
      const V column =
          __builtin_shufflevector(upper, lower, kPair, kPair + 1, kPair + 4, kPair + 5);
      store(to + (c + k) * to_stride, column, rows);
    });
  }
  for (; c < columns; ++c) {
    for (int64_t r = 0; r < rows; ++r) to[c * to_stride + r] = from[r * from_stride + c];
  }
}

// to[c * to_stride + r] = from[r * from_stride + c]
template <class T>
void transpose(const T* from, int64_t from_stride, int64_t rows, int64_t columns, T* to,
               int64_t to_stride) {
  int64_t r = 0;
  if constexpr (sizeof(T) == 4) {
    for (; r + kLanes <= rows; r += kLanes) {
      const T* block = from + r * from_stride;
      int64_t c = 0;
      for (; c + 4 <= columns; c += 4) {
        const auto words =
            gather<4>([&](int lane) JITNEY_LAMBDA { return block + lane * from_stride + c; });
        JITNEY_UNROLL
        for (int k = 0; k < 4; ++k) store(to + (c + k) * to_stride + r, words.word[k]);
      }
      for (; c < columns; ++c) {
        for (int i = 0; i < kLanes; ++i) to[c * to_stride + r + i] = block[i * from_stride + c];
      }
    }
  }
  if constexpr (std::is_same_v<T, float>) {
    for (; r + 3 <= rows; r += 4) {
      transpose_four_rows(from + r * from_stride, from_stride, min<int64_t>(4, rows - r), columns,
                          to + r, to_stride);
    }
  }
  for (; r < rows; ++r) {
    for (int64_t c = 0; c < columns; ++c) to[c * to_stride + r] = from[r * from_stride + c];
  }
}

}  // namespace jitney::JITNEY_ISA
