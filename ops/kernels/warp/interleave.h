// Stores one vector per channel as interleaved pixels.
#pragma once

#include "ops/kernels/isa/simd.h"

namespace jitney::JITNEY_ISA {

// Stores the low three bytes of every word.
JITNEY_INLINE void store_three_bytes(uint8_t* to, U32 words) {
#ifdef __AVX2__
  const I8 control = from_lanes<I8>([](int i) JITNEY_LAMBDA { return i % 16 % 12 * 4 / 3; });
  const U32 quarters =
      bits_as<U32>(JITNEY_MM(shuffle_epi8)(bits_as<Raw>(words), bits_as<Raw>(control)));
  const U32 packed = shuffle<[](int i) { return i * 4 / 3 % kLanes; }>(quarters, quarters);
  store(to, low_half(packed));
  store(to + kVectorBytes / 2, low_half(high_half(packed)));
#else
  for (int i = 0; i < 3 * kLanes; ++i) to[i] = static_cast<uint8_t>(words[i / 3] >> (i % 3 * 8));
#endif
}

// Writes kLanes pixels. Each lane of `channel` holds one zero-extended T.
template <class T, int Channels>
JITNEY_INLINE void store_interleaved(T* to, const U32* channel) {
  const auto zip = [](U32 a, U32 b, auto half) JITNEY_LAMBDA {
    constexpr int kFirst = half() * kLanes / 2;
    return shuffle<[](int i) { return kFirst + i / 2 + i % 2 * kLanes; }>(a, b);
  };
  if constexpr (Channels == 1) {
    store(to, narrow<T>(channel[0]));
  } else if constexpr (Channels == 2) {
    unrolled<2>([&](auto half) JITNEY_LAMBDA {
      store(to + half * kLanes, narrow<T>(zip(channel[0], channel[1], half)));
    });
  } else if constexpr (sizeof(T) == 1) {
    const U32 words = channel[0] | (channel[1] << 8) | (channel[2] << 16);
    if constexpr (Channels == 3) {
      store_three_bytes(to, words);
    } else {
      store(to, words | (channel[3] << 24));
    }
  } else if constexpr (Channels == 3) {
    // Three and the lane count are coprime, so one permutation per channel puts each value in the
    // lane that it is stored from. The three vectors then only need blending.
    U32 placed[3];
    unrolled<3>([&](auto c) JITNEY_LAMBDA {
      constexpr int kInverseOfThree = 11;  // Modulo 4, 8 and 16.
      placed[c] = shuffle<[](int i) {
        return (i + kLanes - decltype(c)::value) * kInverseOfThree % kLanes;
      }>(channel[c], channel[c]);
    });
    unrolled<3>([&](auto part) JITNEY_LAMBDA {
      constexpr int kFirst = part() * kLanes;
      const U32 two = shuffle<[](int i) { return (kFirst + i) % 3 == 1 ? i + kLanes : i; }>(
          placed[0], placed[1]);
      const U32 all =
          shuffle<[](int i) { return (kFirst + i) % 3 == 2 ? i + kLanes : i; }>(two, placed[2]);
      store(to + kFirst, narrow<T>(all));
    });
  } else {
    static_assert(Channels == 4);
    unrolled<2>([&](auto half) JITNEY_LAMBDA {
      const U32 even = zip(channel[0], channel[2], half);
      const U32 odd = zip(channel[1], channel[3], half);
      unrolled<2>([&](auto quarter) JITNEY_LAMBDA {
        store(to + (2 * half + quarter) * kLanes, narrow<T>(zip(even, odd, quarter)));
      });
    });
  }
}

}  // namespace jitney::JITNEY_ISA
