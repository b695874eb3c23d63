// The linear layer over the integer product.
#pragma once

#include "ops/kernels/quantized/product.h"

namespace jitney::JITNEY_ISA {

inline Row round_row(const quantized::Layer& layer, const float* x, const RoundedRows& rounded,
                     int64_t row) {
  const int64_t group = layer.activation_group ? *layer.activation_group : layer.depth;
  Segment* segment = rounded.segments(row);
  round_groups(x, layer.depth, group, rounded.codes(row), [&](int64_t first, float scale) {
    for (int64_t k = first; k < min(first + group, layer.depth); k += rounded.shape.length) {
      (segment++)->scale = scale;
    }
  });
  std::memset(rounded.codes(row) + layer.depth, 0, rounded.shape.padded_depth - layer.depth);
  return rounded.finish(row, layer);
}

inline void linear(const quantized::Layer& layer, const quantized::Linear::Problem& problem,
                   const cpu::Executor& executor) {
  const Segments shape(layer, layer.activation_group ? *layer.activation_group : 0);
  const int64_t blocks = ceil_div(layer.outputs, kBlock);
  const int64_t pass = rows_per_pass(shape);
  const bool worth_threads = problem.rows * layer.outputs * layer.depth >= kIntegerWorkForThreads;

  const auto run_rows = [&](int64_t begin, int64_t end, const cpu::Executor& within) {
    const RoundedRows rounded(shape, min(pass, end - begin));
    Row starts[kMostRowsInPass];
    for (int64_t first = begin, rows = 0; first < end; first += rows) {
      rows = next_pass(end - first, pass);
      within.for_ranges(rows, rows * layer.depth >= 16384, [&](int64_t from, int64_t to) {
        for (int64_t row = from; row < to; ++row) {
          starts[row] = round_row(layer, problem.input + (first + row) * layer.depth, rounded, row);
        }
      });
      const IntegerProduct product{
          layer, shape, starts, nullptr,
          result_of(layer, problem.output + first * layer.outputs, layer.outputs)};
      within.for_ranges(ceil_div(blocks, kProductBlocks), worth_threads,
                        [&](int64_t from, int64_t to) {
                          multiply_integers(product, rows, from * kProductBlocks,
                                            min(to * kProductBlocks, blocks));
                        });
    }
  };
  // Threads share out rows where each gets a full pass, and otherwise the weights.
  if (problem.rows >= executor.threads * pass || blocks < executor.threads * kProductBlocks) {
    executor.for_ranges(problem.rows, worth_threads,
                        [&](int64_t begin, int64_t end) { run_rows(begin, end, cpu::Executor{}); });
  } else {
    run_rows(0, problem.rows, executor);
  }
}

}  // namespace jitney::JITNEY_ISA
