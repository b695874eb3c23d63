// Three ways to load the interpolation windows of a vector of pixels. InteriorWindows loads rows of
// taps that lie inside the image. BorderPixels loads whole pixels, after the border mode is
// applied. StridedWindow loads single values, for any strides.
#pragma once

#include "ops/kernels/isa/gather.h"
#include "ops/kernels/warp/span.h"

namespace jitney::JITNEY_ISA {

// Element `index` of the gathered words, read as an array of T and zero-extended.
template <class T, int N>
JITNEY_INLINE U32 element_of(const Words<N>& words, int index) {
  constexpr int kBytes = sizeof(T);
  const int byte = index * kBytes % 4;
  const U32 word = words.word[index * kBytes / 4];
  if constexpr (kBytes == 4) return word;
  if (byte + kBytes == 4) return word >> (32 - 8 * kBytes);
  if (byte == 0) return word & (UINT32_MAX >> (32 - 8 * kBytes));
  return byte == 1 ? pick_bytes<1, -1, -1, -1>(word) : pick_bytes<2, -1, -1, -1>(word);
}

// The taps of `Channels` interleaved channels, in an image whose rows are contiguous.
template <class Filter, int Channels>
class InteriorWindows {
  using Stored = Filter::Pixel::Stored;
  static constexpr int kBytes = sizeof(Stored);
  static constexpr int kWords = ceil_div(Filter::kTaps * Channels * kBytes, 4);

 public:
  // The range of first taps for which every load stays inside the image's rows.
  class Bounds {
   public:
    Bounds(const warp::ConstImages& source, bool usable) {
      const int64_t pixels_read = ceil_div(4 * words_read(kWords), Channels * kBytes);
      const bool fits = source.height * source.stride_y + source.width * Channels <= UINT32_MAX;
      if (usable && fits && source.stride_x == Channels) {
        end_x_ = static_cast<uint32_t>(max<int64_t>(source.width - pixels_read + 1, 0));
        end_y_ = static_cast<uint32_t>(max<int64_t>(source.height - Filter::kTaps + 1, 0));
      }
    }
    // False if the image's layout does not allow loading whole 32-bit words.
    [[nodiscard]] bool usable() const { return end_x_ > 0; }
    [[nodiscard]] JITNEY_INLINE bool contain(const Span<Filter>& span) const {
      return contain(span.max_x, span.max_y);
    }
    [[nodiscard]] JITNEY_INLINE bool contain(const Span<Filter>& span, int i) const {
      return contain(load<U32>(span.x + i), load<U32>(span.y + i));
    }

   private:
    [[nodiscard]] JITNEY_INLINE bool contain(U32 x, U32 y) const {
      return !any((x >= end_x_) | (y >= end_y_));
    }
    uint32_t end_x_ = 0, end_y_ = 0;
  };

  template <int Channel>
  struct Window {
    const InteriorWindows& all;

    [[nodiscard]] JITNEY_INLINE U32 tap(int y, int x) const {
      return element_of<Stored>(all.rows_[y], x * Channels + Channel);
    }

    // The first two taps of row `y` of a uint8 image, as a pair of 16-bit integers.
    [[nodiscard]] JITNEY_INLINE I16 byte_pair(int y) const {
      constexpr int kSecond = Channel + Channels;
      const U32* words = all.rows_[y].word;
      if constexpr (kSecond < 4) {
        return bits_as<I16>(pick_bytes<Channel, -1, kSecond, -1>(words[0]));
      } else {
        return bits_as<I16>(pick_bytes<Channel, -1, -1, -1>(words[0]) |
                            pick_bytes<-1, -1, kSecond - 4, -1>(words[1]));
      }
    }
  };

  JITNEY_INLINE InteriorWindows(const Stored* image, int64_t stride_y, const uint32_t* offsets) {
    unrolled<Filter::kTaps>([&](auto y) JITNEY_LAMBDA {
      const Stored* row = image + y * stride_y;
      // Otherwise the compiler adds each offset to `image` first, and then the stride.
      asm("" : "+r"(row));
      rows_[y] = gather<kWords>([&](int lane) JITNEY_LAMBDA { return row + offsets[lane]; });
    });
  }

  template <int Channel>
  [[nodiscard]] JITNEY_INLINE Window<Channel> channel() const {
    return {*this};
  }

 private:
  Words<kWords> rows_[Filter::kTaps];
};

// The index in [0, side) that the border mode maps `at` to. The constant border clamps.
JITNEY_INLINE I32 resolve_border(I32 at, int32_t side, warp::Border border) {
  if (border == warp::Border::constant || border == warp::Border::replicate || side == 1) {
    return min(max(at, I32{}), splat<I32>(side - 1));
  }
  const int32_t mirror = border == warp::Border::reflect ? 2 * side - 1 : 2 * side - 2;
  const int32_t period = border == warp::Border::wrap      ? side
                         : border == warp::Border::reflect ? 2 * side
                                                           : mirror;
  if (any((at < -period) | (at >= 2 * period))) at %= period;
  at = at < 0 ? at + period : at;
  at = at >= period ? at - period : at;
  return at >= side ? mirror - at : at;
}

// The tap coordinates of a vector of pixels, after the border mode is applied.
template <int Taps>
struct BorderTaps {
  alignas(64) int32_t x[Taps][kLanes], y[Taps][kLanes];  // Always inside the image.
  I32 x_is_fill[Taps], y_is_fill[Taps];
  I32 all_fill;  // Lanes in which every tap is the fill value.

  // Returns false, and sets only `all_fill`, if every tap of every lane is the fill value.
  JITNEY_INLINE bool resolve(const warp::Problem& problem, I32 first_x, I32 first_y) {
    const auto width = static_cast<int32_t>(problem.source.width);
    const auto height = static_cast<int32_t>(problem.source.height);
    const bool constant = problem.border == warp::Border::constant;
    all_fill = first_x == kNonFiniteX;
    if (constant) {
      all_fill = (first_x <= -Taps) | (first_x >= width) | (first_y <= -Taps) | (first_y >= height);
    }
    if (!any(~all_fill)) return false;
    for (int k = 0; k < Taps; ++k) {
      const I32 at_x = resolve_border(first_x + k, width, problem.border);
      const I32 at_y = resolve_border(first_y + k, height, problem.border);
      store(x[k], at_x);
      store(y[k], at_y);
      x_is_fill[k] = constant ? at_x != first_x + k : all_fill;
      y_is_fill[k] = constant ? at_y != first_y + k : all_fill;
    }
    return true;
  }
};

// The taps of `Channels` interleaved channels, fetched through BorderTaps a pixel at a time.
template <class Filter, int Channels>
class BorderPixels {
  using Stored = Filter::Pixel::Stored;
  static constexpr int kTaps = Filter::kTaps;
  static constexpr int kWords = ceil_div(Channels * sizeof(Stored), 4);

 public:
  template <int Channel>
  struct Window {
    const BorderPixels& all;

    [[nodiscard]] JITNEY_INLINE U32 tap(int y, int x) const {
      return element_of<Stored>(all.pixels_[y][x], Channel);
    }
    [[nodiscard]] JITNEY_INLINE I16 byte_pair(int y) const {
      return bits_as<I16>(tap(y, 0) | (tap(y, 1) << 16));
    }
  };

  // The image's offsets must fit in 32 bits. Loading whole words may read into the next pixel, so
  // this returns false if a load would reach outside the image.
  JITNEY_INLINE bool locate(const warp::ConstImages& source, const BorderTaps<kTaps>& taps) {
    constexpr uint32_t kRead = 4 * words_read(kWords) / sizeof(Stored);
    U32 furthest{};
    for (int y = 0; y < kTaps; ++y) {
      const U32 row = load<U32>(taps.y[y]) * static_cast<uint32_t>(source.stride_y);
      for (int x = 0; x < kTaps; ++x) {
        const U32 offset = row + load<U32>(taps.x[x]) * Channels;
        store(offsets_[y][x], offset);
        furthest = max(furthest, offset);
      }
    }
    const int64_t row_size = source.width * Channels;
    if (kRead > Channels && source.stride_y != row_size) {  // Rows have gaps between them.
      U32 column{};
      for (int x = 0; x < kTaps; ++x) column = max(column, load<U32>(taps.x[x]));
      return int64_t{max_lane(column)} * Channels + kRead <= row_size;
    }
    return int64_t{max_lane(furthest)} + kRead <= (source.height - 1) * source.stride_y + row_size;
  }

  JITNEY_INLINE void fetch(const Stored* image, const BorderTaps<kTaps>& taps, U32 fill) {
    const U32 fills = fill * (UINT32_MAX / static_cast<Stored>(-1));  // Repeated to fill a word.
    for (int y = 0; y < kTaps; ++y) {
      for (int x = 0; x < kTaps; ++x) {
        const auto words =
            gather<kWords>([&](int lane) JITNEY_LAMBDA { return image + offsets_[y][x][lane]; });
        const I32 is_fill = taps.x_is_fill[x] | taps.y_is_fill[y];
        unrolled<kWords>([&](auto k) JITNEY_LAMBDA {
          pixels_[y][x].word[k] = is_fill != 0 ? fills : words.word[k];
        });
      }
    }
  }

  template <int Channel>
  [[nodiscard]] JITNEY_INLINE Window<Channel> channel() const {
    return {*this};
  }

 private:
  alignas(64) uint32_t offsets_[kTaps][kTaps][kLanes];
  Words<kWords> pixels_[kTaps][kTaps];
};

// The taps' offsets in an image with the given strides.
template <int Taps>
struct TapOffsets {
  int64_t at[Taps][Taps][kLanes];

  JITNEY_INLINE TapOffsets(const BorderTaps<Taps>& taps, int64_t stride_y, int64_t stride_x) {
    using Wide = Vec<int64_t>;
    const auto scaled = [](const int32_t* index, int64_t stride) JITNEY_LAMBDA {
      return from_lanes<Wide>([&](int i) JITNEY_LAMBDA { return index[i]; }) * stride;
    };
    for (int i = 0; i < kLanes; i += kSize<Wide>) {
      Wide columns[Taps];
      for (int x = 0; x < Taps; ++x) columns[x] = scaled(taps.x[x] + i, stride_x);
      for (int y = 0; y < Taps; ++y) {
        const Wide row = scaled(taps.y[y] + i, stride_y);
        for (int x = 0; x < Taps; ++x) store(at[y][x] + i, row + columns[x]);
      }
    }
  }
};

// Converts a comparison's result to the lane width of V.
template <class V>
JITNEY_INLINE auto mask_for(I32 mask) {
  return convert<std::conditional_t<sizeof(Lane<V>) == 8, int64_t, int32_t>>(mask) != 0;
}

// The taps of one channel, loaded one value at a time.
template <class Filter>
class StridedWindow {
  using Bits = Filter::Pixel::Bits;
  using Stored = Filter::Pixel::Stored;
  static constexpr int kTaps = Filter::kTaps;

 public:
  JITNEY_INLINE StridedWindow(const Stored* plane, const BorderTaps<kTaps>& taps,
                              const TapOffsets<kTaps>& offsets, Bits fill) {
    for (int y = 0; y < kTaps; ++y) {
      for (int x = 0; x < kTaps; ++x) {
        const Bits value = from_lanes<Bits>(
            [&](int lane) JITNEY_LAMBDA { return load<Stored>(plane + offsets.at[y][x][lane]); });
        values_[y][x] = mask_for<Bits>(taps.x_is_fill[x] | taps.y_is_fill[y]) ? fill : value;
      }
    }
  }

  [[nodiscard]] JITNEY_INLINE Bits tap(int y, int x) const { return values_[y][x]; }
  [[nodiscard]] JITNEY_INLINE I16 byte_pair(int y) const {
    return bits_as<I16>(values_[y][0] | (values_[y][1] << 16));
  }

 private:
  Bits values_[kTaps][kTaps];
};

}  // namespace jitney::JITNEY_ISA
