// Convolution as an integer matrix product, with one row for each output pixel's input patch. If a
// pixel's channels are a whole number of segments, the product reads patches directly from the
// image. Otherwise the patches are copied into rows (im2col).
#pragma once

#include "ops/kernels/quantized/image.h"
#include "ops/kernels/quantized/product.h"

namespace jitney::JITNEY_ISA {

class Convolution {
 public:
  Convolution(const quantized::Layer& layer, const quantized::Conv2d::Problem& problem,
              const cpu::Executor& executor)
      : layer_(layer),
        p_(problem),
        group_inputs_(problem.channels / problem.groups),
        channels_per_scale_(channels_per_scale(layer, group_inputs_)),
        layout_(layer, channels_per_scale_),
        reads_image_directly_(channels_per_scale_ != 0 &&
                              channels_per_scale_ % layout_.length == 0),
        image_(problem,
               channels_per_scale_ == 0 ? ScaleGranularity::sample : ScaleGranularity::pixel_group,
               {channels_per_scale_, reads_image_directly_ ? layout_.length : channels_per_scale_,
                layer.bits},
               executor),
        output_height_(problem.height.output_size()),
        output_width_(problem.width.output_size()),
        pixels_(output_height_ * output_width_),
        blocks_(ceil_div(layer.outputs, kBlock)),
        segment_offsets_(layout_.count) {
    for (int64_t s = 0; reads_image_directly_ && s < layout_.count; ++s) {
      const int64_t tap = s * layout_.length / group_inputs_;
      const int64_t pixel = image_.pixel(0, tap / p_.width.kernel * p_.height.dilation,
                                         tap % p_.width.kernel * p_.width.dilation);
      segment_offsets_.data()[s] = s + (pixel * p_.channels - tap * group_inputs_) / layout_.length;
    }
  }

  void run(const cpu::Executor& executor) const {
    // Threads split the rows. With few rows, they split the output channels too.
    const int64_t rows = p_.batch * pixels_;
    const int64_t pass_rows = rows_per_pass(layout_);
    const int64_t block_groups = ceil_div(blocks_, kMicrokernelBlocks);
    const int64_t parts = min(
        ceil_div(executor.threads, max<int64_t>(1, p_.groups * rows / pass_rows)), block_groups);
    const auto tasks = [&](int64_t begin, int64_t end) {
      const QuantizedRows patches(layout_, reads_image_directly_ ? 0 : pass_rows);
      const Buffer<float> scratch(p_.channels_last ? 0 : pass_rows * layer_.outputs);
      while (begin < end) {
        const int64_t row = begin % rows;
        const int64_t part = begin / rows % parts;
        const int64_t count = rows_in_next_pass(min(rows - row, end - begin), pass_rows);
        run_pass(begin / rows / parts, row, count, block_groups * part / parts * kMicrokernelBlocks,
                 min(block_groups * (part + 1) / parts * kMicrokernelBlocks, blocks_), patches,
                 scratch.data());
        begin += count;
      }
    };
    executor.for_ranges(
        p_.groups * parts * rows,
        p_.groups * rows * layer_.outputs * layer_.k_size >= kMinIntegerWorkForThreads, tasks);
  }

 private:
  void run_pass(int64_t group, int64_t first_row, int64_t count, int64_t first_block,
                int64_t end_block, const QuantizedRows& patches, float* scratch) const {
    QuantizedRow rows[kMaxRowsPerPass];
    find_patches(group, first_row, count, patches, rows);
    quantized::Layer layer = layer_;
    layer.tiles +=
        group * blocks_ * (layout_.padded_k_size / kChunk) * layer.bits * quantized::kLineBytes;
    layer.scales += group * blocks_ * layout_.weight_groups * kBlock;
    if (layer.bias != nullptr) layer.bias += group * layer.outputs;

    const int64_t all_outputs = p_.groups * layer.outputs;
    const auto multiply = [&](const FloatEpilogue& epilogue) {
      multiply_integers({layer, layout_, rows,
                         reads_image_directly_ ? segment_offsets_.data() : nullptr, epilogue},
                        count, first_block, end_block);
    };
    if (p_.channels_last) {
      const int64_t at = first_row * all_outputs + group * layer.outputs;
      return multiply(epilogue_of(layer, p_.output + at, all_outputs,
                                  p_.residual == nullptr ? nullptr : p_.residual + at));
    }
    multiply(epilogue_of(layer, scratch, layer.outputs));
    const int64_t first = first_block * kBlock;
    const int64_t channels = min(end_block * kBlock, layer.outputs) - first;
    for (int64_t row = 0; row < count;) {
      const int64_t n = (first_row + row) / pixels_;
      const int64_t pixel = (first_row + row) % pixels_;
      const int64_t run = min(count - row, pixels_ - pixel);
      transpose(scratch + row * layer.outputs + first, layer.outputs, run, channels,
                p_.output + (n * all_outputs + group * layer.outputs + first) * pixels_ + pixel,
                pixels_);
      row += run;
    }
  }

  void find_patches(int64_t group, int64_t first_row, int64_t count, const QuantizedRows& patches,
                    QuantizedRow* rows) const {
    const int64_t channel = group * group_inputs_;
    const int64_t segment =
        channels_per_scale_ == 0
            ? 0
            : channel / (reads_image_directly_ ? layout_.length : channels_per_scale_);
    int64_t n = first_row / pixels_;
    int64_t y = first_row % pixels_ / output_width_;
    int64_t x = first_row % output_width_;
    for (int64_t row = 0; row < count; ++row) {
      const int64_t corner = image_.pixel(n, y * p_.height.stride, x * p_.width.stride);
      rows[row] = {image_.codes(corner) + channel, image_.segments(corner) + segment};
      if (!reads_image_directly_) im2col(rows[row], n, patches, row);
      if (++x < output_width_) continue;
      x = 0;
      if (++y < output_height_) continue;
      y = 0;
      ++n;
    }
    // This is a second loop because a load stalls on bytes that several stores have just written.
    for (int64_t row = 0; row < count && !reads_image_directly_; ++row)
      rows[row] = patches.add_corrections(row, layer_);
  }

  // Copies one patch into row `row` of `patches`. A copied patch has a single scale: that of its
  // sample, or that of its only pixel.
  JITNEY_INLINE void im2col(QuantizedRow corner, int64_t sample, const QuantizedRows& patches,
                            int64_t row) const {
    using Bytes = Vec<int8_t, (kVectorBytes < kChunk ? kVectorBytes : kChunk)>;
    // If the taps of a kernel row are adjacent in memory, they are copied as one run.
    const bool taps_are_adjacent = p_.groups == 1 && p_.width.dilation == 1;
    const int64_t runs = taps_are_adjacent ? 1 : p_.width.kernel;
    const int64_t run = taps_are_adjacent ? p_.width.kernel * group_inputs_ : group_inputs_;
    const int64_t tap_stride_x = p_.width.dilation * p_.channels;
    const int64_t tap_stride_y = image_.pixel(0, p_.height.dilation, 0) * p_.channels;
    const int64_t height = p_.height.kernel;
    int8_t* to = patches.codes(row);
    for (int64_t y = 0; y < height; ++y) {
      for (int64_t x = 0; x < runs; ++x, to += run) {
        const int8_t* from = corner.codes + y * tap_stride_y + x * tap_stride_x;
        // Copies whole vectors. The next run or row overwrites the excess.
        for (int64_t i = 0; i < run; i += kSize<Bytes>) store(to + i, load<Bytes>(from + i));
      }
    }
    for (int i = 0; i < kChunk; i += kSize<Bytes>) store(to + i, Bytes{});
    for (int64_t s = 0; s < layout_.count; ++s) {
      patches.segments(row)[s].scale =
          channels_per_scale_ == 0 ? *image_.scales(sample) : corner.segments->scale;
    }
  }

  const quantized::Layer& layer_;
  const quantized::Conv2d::Problem& p_;
  int64_t group_inputs_;
  int64_t channels_per_scale_;  // 0 if a whole sample shares a scale.
  SegmentLayout layout_;
  bool reads_image_directly_;
  QuantizedImage image_;
  int64_t output_height_, output_width_, pixels_, blocks_;
  Buffer<int64_t> segment_offsets_;
};

}  // namespace jitney::JITNEY_ISA
