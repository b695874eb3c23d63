// The linear layer: quantizes the input's rows and multiplies them by the packed weights.
#pragma once

#include "ops/kernels/quantized/product.h"

namespace jitney::JITNEY_ISA {

inline QuantizedRow quantize_row(const quantized::Layer& layer, const float* x,
                                 const QuantizedRows& quantized_rows, int64_t row) {
  const int64_t group = layer.activation_group ? *layer.activation_group : layer.k_size;
  Segment* segment = quantized_rows.segments(row);
  quantize_groups(x, layer.k_size, group, quantized_rows.codes(row),
                  [&](int64_t first, float scale) {
                    for (int64_t k = first; k < min(first + group, layer.k_size);
                         k += quantized_rows.layout.length) {
                      (segment++)->scale = scale;
                    }
                  });
  std::memset(quantized_rows.codes(row) + layer.k_size, 0,
              quantized_rows.layout.padded_k_size - layer.k_size);
  return quantized_rows.add_corrections(row, layer);
}

inline void linear(const quantized::Layer& layer, const quantized::Linear::Problem& problem,
                   const cpu::Executor& executor) {
  const SegmentLayout layout(layer, layer.activation_group ? *layer.activation_group : 0);
  const int64_t blocks = ceil_div(layer.outputs, kBlock);
  const int64_t pass_rows = rows_per_pass(layout);
  const bool worth_threads =
      problem.rows * layer.outputs * layer.k_size >= kMinIntegerWorkForThreads;

  const auto run_rows = [&](int64_t begin, int64_t end, const cpu::Executor& inner_executor) {
    const QuantizedRows quantized_rows(layout, min(pass_rows, end - begin));
    QuantizedRow starts[kMaxRowsPerPass];
    for (int64_t first = begin, rows = 0; first < end; first += rows) {
      rows = rows_in_next_pass(end - first, pass_rows);
      inner_executor.for_ranges(rows, rows * layer.k_size >= 16384, [&](int64_t from, int64_t to) {
        for (int64_t row = from; row < to; ++row) {
          starts[row] = quantize_row(layer, problem.input + (first + row) * layer.k_size,
                                     quantized_rows, row);
        }
      });
      const IntegerProduct product{
          layer, layout, starts, nullptr,
          epilogue_of(layer, problem.output + first * layer.outputs, layer.outputs)};
      inner_executor.for_ranges(ceil_div(blocks, kMicrokernelBlocks), worth_threads,
                                [&](int64_t from, int64_t to) {
                                  multiply_integers(product, rows, from * kMicrokernelBlocks,
                                                    min(to * kMicrokernelBlocks, blocks));
                                });
    }
  };
  // Threads split the rows if each gets a full pass, and otherwise split the output channels.
  if (problem.rows >= executor.threads * pass_rows ||
      blocks < executor.threads * kMicrokernelBlocks) {
    executor.for_ranges(problem.rows, worth_threads,
                        [&](int64_t begin, int64_t end) { run_rows(begin, end, cpu::Executor{}); });
  } else {
    run_rows(0, problem.rows, executor);
  }
}

}  // namespace jitney::JITNEY_ISA
