// Convolution: each output pixel's patch becomes a row of the integer product.
#pragma once

#include "quantized/image.h"
#include "quantized/product.h"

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
        image_(problem, group_ == 0 ? Sharing::sample : Sharing::pixel_group, group_, executor),
        pixels_(problem.y.output * problem.x.output),
        blocks_(ceil_div(layer.outputs, kBlock)) {}

  void run(const cpu::Executor& executor) const {
    // With few pixels, threads share out the weights as well, and each gathers its own patches.
    const int64_t rows = p_.batch * pixels_;
    const int64_t pass = rows_per_pass(shape_);
    const int64_t wide_blocks = ceil_div(blocks_, kProductBlocks);
    const int64_t parts =
        min(ceil_div(executor.threads, max<int64_t>(1, p_.groups * rows / pass)), wide_blocks);
    const auto tasks = [&](int64_t begin, int64_t end) {
      const RoundedRows patches(shape_, pass);
      const Buffer<float> scratch(p_.channels_last ? 0 : pass * layer_.outputs);
      while (begin < end) {
        const int64_t row = begin % rows;
        const int64_t part = begin / rows % parts;
        const int64_t count = min(min(pass, rows - row), end - begin);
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
    gather_patches(group, first_row, count, patches);
    quantized::Layer layer = layer_;
    layer.tiles +=
        group * blocks_ * (shape_.padded_depth / kChunk) * layer.bits * quantized::kLineBytes;
    layer.scales += group * blocks_ * shape_.weight_groups * kBlock;
    if (layer.bias != nullptr) layer.bias += group * layer.outputs;

    const int64_t all_outputs = p_.groups * layer.outputs;
    if (p_.channels_last) {
      float* output = p_.output + first_row * all_outputs + group * layer.outputs;
      return multiply_integers({layer, patches, output, all_outputs}, count, first_block,
                               end_block);
    }
    multiply_integers({layer, patches, scratch, layer.outputs}, count, first_block, end_block);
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

  void gather_patches(int64_t group, int64_t first_row, int64_t count,
                      const RoundedRows& patches) const {
    // Where the taps of one kernel row lie side by side, they are copied as one run.
    const int64_t taps_per_run = p_.groups == 1 && p_.x.dilation == 1 ? p_.x.kernel : 1;
    const int64_t run = taps_per_run * inputs_;
    const int64_t first_scale = group_ == 0 ? 0 : group * inputs_ / group_;
    int64_t n = first_row / pixels_;
    int64_t y = first_row % pixels_ / p_.x.output;
    int64_t x = first_row % p_.x.output;
    for (int64_t row = 0; row < count; ++row) {
      int8_t* to = patches.codes(row);
      RoundedRows::Segment* segment = patches.segments(row);
      for (int64_t ky = 0; ky < p_.y.kernel; ++ky) {
        for (int64_t kx = 0; kx < p_.x.kernel; kx += taps_per_run, to += run) {
          const int64_t pixel = image_.pixel(n, y * p_.y.stride + ky * p_.y.dilation,
                                             x * p_.x.stride + kx * p_.x.dilation);
          // Whole vectors: what runs over is overwritten by the next run or row.
          const int8_t* from = image_.codes(pixel) + group * inputs_;
          for (int64_t i = 0; i < run; i += kVectorBytes) store(to + i, load<I8>(from + i));
          if (group_ == 0) continue;
          const float* scale = image_.scales(pixel) + first_scale;
          for (int64_t i = 0; i < run; i += group_, ++scale) {
            for (int64_t k = 0; k < group_; k += shape_.length) (segment++)->scale = *scale;
          }
        }
      }
      if (group_ == 0) {
        for (int64_t s = 0; s < shape_.count; ++s) segment[s].scale = *image_.scales(n);
      }
      patches.finish(row, layer_);
      if (++x < p_.x.output) continue;
      x = 0;
      if (++y < p_.y.output) continue;
      y = 0;
      ++n;
    }
  }

  const quantized::Layer& layer_;
  const quantized::Conv2d::Problem& p_;
  int64_t inputs_;
  int64_t group_;  // Channels of a pixel that share a scale; 0 where a sample shares one.
  Segments shape_;
  RoundedImage image_;
  int64_t pixels_, blocks_;
};

}  // namespace jitney::JITNEY_ISA
