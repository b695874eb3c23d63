// Convolution: each output pixel's patch is a row of the integer product. Where pixels hold whole
// segments the product reads them in the image, and otherwise the patches are copied out.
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
        inputs_(problem.channels / problem.groups),
        group_(channels_per_scale(layer, inputs_)),
        shape_(layer, group_),
        in_place_(group_ != 0 && group_ % shape_.length == 0),
        image_(problem, group_ == 0 ? Sharing::sample : Sharing::pixel_group,
               {group_, in_place_ ? shape_.length : group_, layer.bits}, executor),
        pixels_(problem.y.output * problem.x.output),
        blocks_(ceil_div(layer.outputs, kBlock)),
        places_(shape_.count) {
    for (int64_t s = 0; in_place_ && s < shape_.count; ++s) {
      const int64_t tap = s * shape_.length / inputs_;
      const int64_t pixel =
          image_.pixel(0, tap / p_.x.kernel * p_.y.dilation, tap % p_.x.kernel * p_.x.dilation);
      places_.data()[s] = s + (pixel * p_.channels - tap * inputs_) / shape_.length;
    }
  }

  void run(const cpu::Executor& executor) const {
    // With few pixels, threads share out the weights as well.
    const int64_t rows = p_.batch * pixels_;
    const int64_t pass = rows_per_pass(shape_);
    const int64_t wide_blocks = ceil_div(blocks_, kProductBlocks);
    const int64_t parts =
        min(ceil_div(executor.threads, max<int64_t>(1, p_.groups * rows / pass)), wide_blocks);
    const auto tasks = [&](int64_t begin, int64_t end) {
      const RoundedRows patches(shape_, in_place_ ? 0 : pass);
      const Buffer<float> scratch(p_.channels_last ? 0 : pass * layer_.outputs);
      while (begin < end) {
        const int64_t row = begin % rows;
        const int64_t part = begin / rows % parts;
        const int64_t count = next_pass(min(rows - row, end - begin), pass);
        run_pass(begin / rows / parts, row, count, wide_blocks * part / parts * kProductBlocks,
                 min(wide_blocks * (part + 1) / parts * kProductBlocks, blocks_), patches,
                 scratch.data());
        begin += count;
      }
    };
    executor.for_ranges(p_.groups * parts * rows,
                        p_.groups * rows * layer_.outputs * layer_.depth >= kIntegerWorkForThreads,
                        tasks);
  }

 private:
  void run_pass(int64_t group, int64_t first_row, int64_t count, int64_t first_block,
                int64_t end_block, const RoundedRows& patches, float* scratch) const {
    Row rows[kMostRowsInPass];
    find_patches(group, first_row, count, patches, rows);
    quantized::Layer layer = layer_;
    layer.tiles +=
        group * blocks_ * (shape_.padded_depth / kChunk) * layer.bits * quantized::kLineBytes;
    layer.scales += group * blocks_ * shape_.weight_groups * kBlock;
    if (layer.bias != nullptr) layer.bias += group * layer.outputs;

    const int64_t all_outputs = p_.groups * layer.outputs;
    const auto multiply = [&](const dense::Result& result) {
      multiply_integers({layer, shape_, rows, in_place_ ? places_.data() : nullptr, result}, count,
                        first_block, end_block);
    };
    if (p_.channels_last) {
      const int64_t at = first_row * all_outputs + group * layer.outputs;
      return multiply(result_of(layer, p_.output + at, all_outputs,
                                p_.residual == nullptr ? nullptr : p_.residual + at));
    }
    multiply(result_of(layer, scratch, layer.outputs));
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

  void find_patches(int64_t group, int64_t first_row, int64_t count, const RoundedRows& patches,
                    Row* rows) const {
    const int64_t channel = group * inputs_;
    const int64_t segment = group_ == 0 ? 0 : channel / (in_place_ ? shape_.length : group_);
    int64_t n = first_row / pixels_;
    int64_t y = first_row % pixels_ / p_.x.output;
    int64_t x = first_row % p_.x.output;
    for (int64_t row = 0; row < count; ++row) {
      const int64_t corner = image_.pixel(n, y * p_.y.stride, x * p_.x.stride);
      rows[row] = {image_.codes(corner) + channel, image_.segments(corner) + segment};
      if (!in_place_) copy_patch(rows[row], n, patches, row);
      if (++x < p_.x.output) continue;
      x = 0;
      if (++y < p_.y.output) continue;
      y = 0;
      ++n;
    }
    // Not at once: a load of bytes that several stores have just written waits for them all.
    for (int64_t row = 0; row < count && !in_place_; ++row) rows[row] = patches.finish(row, layer_);
  }

  // A patch that is not read in place has one scale: its sample's, or that of its only pixel.
  JITNEY_INLINE void copy_patch(Row corner, int64_t sample, const RoundedRows& patches,
                                int64_t row) const {
    using Bytes = Vec < int8_t, kVectorBytes<kChunk ? kVectorBytes : kChunk>;
    // Where the taps of one kernel row lie side by side, they are copied as one run.
    const bool together = p_.groups == 1 && p_.x.dilation == 1;
    const int64_t runs = together ? 1 : p_.x.kernel;
    const int64_t run = together ? p_.x.kernel * inputs_ : inputs_;
    const int64_t across = p_.x.dilation * p_.channels;
    const int64_t down = image_.pixel(0, p_.y.dilation, 0) * p_.channels;
    const int64_t height = p_.y.kernel;
    int8_t* to = patches.codes(row);
    for (int64_t y = 0; y < height; ++y) {
      for (int64_t x = 0; x < runs; ++x, to += run) {
        const int8_t* from = corner.codes + y * down + x * across;
        // Whole vectors: what runs over is overwritten by the next run or row.
        for (int64_t i = 0; i < run; i += kSize<Bytes>) store(to + i, load<Bytes>(from + i));
      }
    }
    for (int i = 0; i < kChunk; i += kSize<Bytes>) store(to + i, Bytes{});
    for (int64_t s = 0; s < shape_.count; ++s) {
      patches.segments(row)[s].scale =
          group_ == 0 ? *image_.scales(sample) : corner.segments->scale;
    }
  }

  const quantized::Layer& layer_;
  const quantized::Conv2d::Problem& p_;
  int64_t inputs_;
  int64_t group_;  // Channels of a pixel that share a scale; 0 where a sample shares one.
  Segments shape_;
  bool in_place_;
  RoundedImage image_;
  int64_t pixels_, blocks_;
  Buffer<int64_t> places_;
};

}  // namespace jitney::JITNEY_ISA
