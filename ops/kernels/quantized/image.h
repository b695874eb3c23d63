// A convolution's input, quantized once to 8 bits, in channels-last layout and with its zero
// padding.
#pragma once

#include "ops/kernels/isa/buffer.h"
#include "ops/kernels/isa/executor.h"
#include "ops/kernels/isa/gather.h"
#include "ops/kernels/quantized/operands.h"

namespace jitney::JITNEY_ISA {

// Which activations share a scale. Two samples never do, so a result does not depend on the rest of
// the batch.
enum class ScaleGranularity : uint8_t { sample, channel, pixel_group };

class QuantizedImage {
 public:
  // How a pixel's channels are divided, for ScaleGranularity::pixel_group.
  struct ChannelSplit {
    int64_t group;    // Channels that share a scale.
    int64_t segment;  // Channels in a segment. Divides `group`.
    int bits;         // The weights' bit width.
  };

  QuantizedImage(const quantized::Conv2d::Problem& problem, ScaleGranularity granularity,
                 const ChannelSplit& split, const cpu::Executor& executor)
      : p_(problem),
        granularity_(granularity),
        split_(split),
        height_(problem.height.size + 2 * problem.height.padding),
        width_(problem.width.size + 2 * problem.width.padding),
        scales_per_sample_(granularity == ScaleGranularity::channel ? problem.channels : 1),
        segments_per_pixel_(
            granularity == ScaleGranularity::pixel_group ? problem.channels / split.segment : 0),
        codes_(problem.batch * height_ * width_ * problem.channels + kVectorBytes),
        segments_(problem.batch * height_ * width_ * segments_per_pixel_),
        scales_(problem.batch * scales_per_sample_),
        largest_(problem.batch * scales_per_sample_) {
    const bool worth_threads = p_.batch * height_ * width_ * p_.channels >= 16384;
    if (granularity != ScaleGranularity::pixel_group) {
      executor.for_ranges(p_.batch, worth_threads, [&](int64_t begin, int64_t end) {
        for (int64_t n = begin; n < end; ++n) compute_scales(n);
      });
    }
    executor.for_ranges(p_.batch * height_, worth_threads, [&](int64_t begin, int64_t end) {
      const Buffer<float> values(p_.channels_last ? 0 : p_.width.size * p_.channels);
      for (int64_t row = begin; row < end; ++row) quantize_image_row(row, values.data());
    });
    std::memset(codes_.data() + pixel(p_.batch, 0, 0) * p_.channels, 0, kVectorBytes);
  }

  // The index of a pixel. The coordinates include the padding.
  [[nodiscard]] int64_t pixel(int64_t n, int64_t y, int64_t x) const {
    return (n * height_ + y) * width_ + x;
  }
  // The buffer is padded, so that a vector load may start at any code.
  [[nodiscard]] const int8_t* codes(int64_t pixel) const {
    return codes_.data() + pixel * p_.channels;
  }
  // Only for ScaleGranularity::pixel_group.
  [[nodiscard]] const Segment* segments(int64_t pixel) const {
    return segments_.data() + pixel * segments_per_pixel_;
  }
  // Only for ScaleGranularity::sample and ScaleGranularity::channel.
  [[nodiscard]] const float* scales(int64_t sample) const {
    return scales_.data() + sample * scales_per_sample_;
  }

 private:
  void compute_scales(int64_t n) const {
    const int64_t pixels = p_.height.size * p_.width.size;
    const float* image = p_.input + n * pixels * p_.channels;
    int32_t* largest = largest_.data() + n * scales_per_sample_;
    if (granularity_ == ScaleGranularity::sample) {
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
    for (int64_t c = 0; c < scales_per_sample_; c += kLanes) {
      store(scales_.data() + n * scales_per_sample_ + c,
            Quantizer(load<I32>(largest + c, scales_per_sample_ - c)).scale,
            scales_per_sample_ - c);
    }
  }

  void fill_with_zeros(int64_t first_pixel, int64_t count) const {
    std::memset(codes_.data() + first_pixel * p_.channels, 0, count * p_.channels);
    std::memset(segments_.data() + first_pixel * segments_per_pixel_, 0,
                count * segments_per_pixel_ * sizeof(Segment));
  }

  void quantize_image_row(int64_t row, float* scratch) const {
    const int64_t n = row / height_;
    const int64_t y = row % height_ - p_.height.padding;
    if (y < 0 || y >= p_.height.size) return fill_with_zeros(row * width_, width_);
    const int64_t first = row * width_ + p_.width.padding;
    const int64_t columns = p_.width.size;
    const int64_t channels = p_.channels;
    fill_with_zeros(row * width_, p_.width.padding);
    fill_with_zeros(first + columns, p_.width.padding);

    const float* image = p_.input + n * p_.height.size * columns * channels;
    const float* values = scratch;
    if (p_.channels_last) {
      values = image + y * columns * channels;
    } else {
      transpose(image + y * columns, p_.height.size * columns, channels, columns, scratch,
                channels);
    }
    int8_t* codes = codes_.data() + first * channels;
    const int32_t* largest = largest_.data() + n * scales_per_sample_;
    if (granularity_ == ScaleGranularity::sample) {
      quantize_values(values, columns * channels, Quantizer(splat<I32>(*largest)), codes);
    } else if (granularity_ == ScaleGranularity::pixel_group) {
      const int64_t group = split_.group;
      const int64_t length = split_.segment;
      const int bits = split_.bits;
      Segment* segment = segments_.data() + first * segments_per_pixel_;
      quantize_groups(values, columns * channels, group, codes, [&](int64_t at, float scale) {
        for (int64_t k = at; k < at + group; k += length) {
          *segment++ = {scale, offset_correction(codes + k, length, bits)};
        }
      });
    } else {
      for (int64_t c = 0; c < channels; c += kLanes) {
        const int64_t count = min<int64_t>(kLanes, channels - c);
        const Quantizer quantizer(load<I32>(largest + c, count));
        for (int64_t x = 0; x < columns; ++x) {
          quantize_values(values + x * channels + c, count, quantizer, codes + x * channels + c);
        }
      }
    }
  }

  const quantized::Conv2d::Problem& p_;
  ScaleGranularity granularity_;
  ChannelSplit split_;
  int64_t height_, width_, scales_per_sample_, segments_per_pixel_;
  Buffer<int8_t> codes_;
  Buffer<Segment> segments_;
  Buffer<float> scales_;
  Buffer<int32_t> largest_;
};

}  // namespace jitney::JITNEY_ISA
