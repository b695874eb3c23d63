// A convolution's input, rounded once to 8 bits: channels last, with its zero padding in place.
#pragma once

#include "ops/kernels/isa/buffer.h"
#include "ops/kernels/isa/executor.h"
#include "ops/kernels/isa/gather.h"
#include "ops/kernels/quantized/operands.h"

namespace jitney::JITNEY_ISA {

// Which values share a scale. It never reaches across samples.
enum class Sharing : uint8_t { sample, channel, pixel_group };

class RoundedImage {
 public:
  // How a pixel's channels are cut, for Sharing::pixel_group.
  struct Cuts {
    int64_t group;    // So many share a scale.
    int64_t segment;  // It divides the group.
    int bits;         // Of the weights.
  };

  RoundedImage(const quantized::Conv2d::Problem& problem, Sharing sharing, const Cuts& cuts,
               const cpu::Executor& executor)
      : p_(problem),
        sharing_(sharing),
        cuts_(cuts),
        height_(problem.y.input + 2 * problem.y.padding),
        width_(problem.x.input + 2 * problem.x.padding),
        scales_each_(sharing == Sharing::channel ? problem.channels : 1),
        segments_each_(sharing == Sharing::pixel_group ? problem.channels / cuts.segment : 0),
        codes_(problem.batch * height_ * width_ * problem.channels + kVectorBytes),
        segments_(problem.batch * height_ * width_ * segments_each_),
        scales_(problem.batch * scales_each_),
        largest_(problem.batch * scales_each_) {
    const bool worth_threads = p_.batch * height_ * width_ * p_.channels >= 16384;
    if (sharing != Sharing::pixel_group) {
      executor.for_ranges(p_.batch, worth_threads, [&](int64_t begin, int64_t end) {
        for (int64_t n = begin; n < end; ++n) measure(n);
      });
    }
    executor.for_ranges(p_.batch * height_, worth_threads, [&](int64_t begin, int64_t end) {
      const Buffer<float> line(p_.channels_last ? 0 : p_.x.input * p_.channels);
      for (int64_t row = begin; row < end; ++row) round_line(row, line.data());
    });
    std::memset(codes_.data() + pixel(p_.batch, 0, 0) * p_.channels, 0, kVectorBytes);
  }

  // Coordinates count the padding.
  [[nodiscard]] int64_t pixel(int64_t n, int64_t y, int64_t x) const {
    return (n * height_ + y) * width_ + x;
  }
  // A vector may be read from any code on.
  [[nodiscard]] const int8_t* codes(int64_t pixel) const {
    return codes_.data() + pixel * p_.channels;
  }
  // For Sharing::pixel_group.
  [[nodiscard]] const Segment* segments(int64_t pixel) const {
    return segments_.data() + pixel * segments_each_;
  }
  // For the others.
  [[nodiscard]] const float* scales(int64_t sample) const {
    return scales_.data() + sample * scales_each_;
  }

 private:
  void measure(int64_t n) const {
    const int64_t pixels = p_.y.input * p_.x.input;
    const float* image = p_.input + n * pixels * p_.channels;
    int32_t* largest = largest_.data() + n * scales_each_;
    if (sharing_ == Sharing::sample) {
      *largest = largest_magnitude(image, pixels * p_.channels);
    } else if (!p_.channels_last) {
      for (int64_t c = 0; c < p_.channels; ++c) {
        largest[c] = largest_magnitude(image + c * pixels, pixels);
      }
    } else {
      std::memset(largest, 0, p_.channels * sizeof(int32_t));
      for (int64_t i = 0; i < pixels; ++i) {
        for (int64_t c = 0; c < p_.channels; c += kLanes) {
          const int64_t count = p_.channels - c;
          const I32 next = magnitude(load<F32>(image + i * p_.channels + c, count));
          store(largest + c, max(load<I32>(largest + c, count), next), count);
        }
      }
    }
    for (int64_t c = 0; c < scales_each_; c += kLanes) {
      store(scales_.data() + n * scales_each_ + c,
            Grid(load<I32>(largest + c, scales_each_ - c)).scale, scales_each_ - c);
    }
  }

  void clear(int64_t first_pixel, int64_t count) const {
    std::memset(codes_.data() + first_pixel * p_.channels, 0, count * p_.channels);
    std::memset(segments_.data() + first_pixel * segments_each_, 0,
                count * segments_each_ * sizeof(Segment));
  }

  void round_line(int64_t row, float* scratch) const {
    const int64_t n = row / height_;
    const int64_t y = row % height_ - p_.y.padding;
    if (y < 0 || y >= p_.y.input) return clear(row * width_, width_);
    const int64_t first = row * width_ + p_.x.padding;
    const int64_t columns = p_.x.input;
    const int64_t channels = p_.channels;
    clear(row * width_, p_.x.padding);
    clear(first + columns, p_.x.padding);

    const float* image = p_.input + n * p_.y.input * columns * channels;
    const float* line = scratch;
    if (p_.channels_last) {
      line = image + y * columns * channels;
    } else {
      transpose(image + y * columns, p_.y.input * columns, channels, columns, scratch, channels);
    }
    int8_t* codes = codes_.data() + first * channels;
    const int32_t* largest = largest_.data() + n * scales_each_;
    if (sharing_ == Sharing::sample) {
      round_values(line, columns * channels, Grid(splat<I32>(*largest)), codes);
    } else if (sharing_ == Sharing::pixel_group) {
      const int64_t group = cuts_.group;
      const int64_t length = cuts_.segment;
      const int bits = cuts_.bits;
      Segment* segment = segments_.data() + first * segments_each_;
      round_groups(line, columns * channels, group, codes, [&](int64_t at, float scale) {
        for (int64_t k = at; k < at + group; k += length) {
          *segment++ = {scale, correction_for(codes + k, length, bits)};
        }
      });
    } else {
      for (int64_t c = 0; c < channels; c += kLanes) {
        const int64_t count = min<int64_t>(kLanes, channels - c);
        const Grid grid(load<I32>(largest + c, count));
        for (int64_t x = 0; x < columns; ++x) {
          round_values(line + x * channels + c, count, grid, codes + x * channels + c);
        }
      }
    }
  }

  const quantized::Conv2d::Problem& p_;
  Sharing sharing_;
  Cuts cuts_;
  int64_t height_, width_, scales_each_, segments_each_;
  Buffer<int8_t> codes_;
  Buffer<Segment> segments_;
  Buffer<float> scales_;
  Buffer<int32_t> largest_;
};

}  // namespace jitney::JITNEY_ISA
