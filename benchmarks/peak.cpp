// Loops that do nothing but multiply and add in registers. Each returns how many it did.
#include <cstdint>

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace {

#ifdef __AVX512BW__
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
constexpr int kChains = 12;
constexpr int kTurns = 200'000;

template <class V, class Step>
void spin(const Step& step) {
  V sums[kChains] = {};
  V factor{};
  for (int turn = 0; turn < kTurns; ++turn) {
#pragma GCC unroll 12
    for (V& sum : sums) {
#ifdef __x86_64__
      asm volatile("" : "+v"(factor), "+v"(sum));
#else
      asm volatile("" : "+w"(factor), "+w"(sum));
#endif
      sum = step(sum, factor);
    }
  }
}

}  // namespace

extern "C" double float_loop() {
  using V = float __attribute__((vector_size(kBytes)));
  spin<V>([](V sum, V x) { return sum + x * x; });
  return 1.0 * kTurns * kChains * kBytes / sizeof(float);
}

// Without VNNI, the pair multiply and a 16-bit sum, which only narrow weights can keep up.
extern "C" double byte_loop() {
#ifdef __AVX512VNNI__
  spin<__m512i>([](__m512i sum, __m512i x) { return _mm512_dpbusd_epi32(sum, x, x); });
#elif defined(__AVX512BW__)
  spin<__m512i>(
      [](__m512i sum, __m512i x) { return _mm512_add_epi16(sum, _mm512_maddubs_epi16(x, x)); });
#elif defined(__AVX2__)
  spin<__m256i>(
      [](__m256i sum, __m256i x) { return _mm256_add_epi16(sum, _mm256_maddubs_epi16(x, x)); });
#else
  using V = int8_t __attribute__((vector_size(kBytes)));
  spin<V>([](V sum, V x) { return sum + x * x; });
#endif
  return 1.0 * kTurns * kChains * kBytes;
}
