// The linear layer over the integer product.
#pragma once

#include "quantized/product.h"

namespace jitney::JITNEY_ISA {

inline void round_row(const quantized::Layer& layer, const float* x, const RoundedRows& rounded,
                      int64_t row) {
  const int64_t group = layer.activation_group ? *layer.activation_group : layer.depth;
  RoundedRows::Segment* segment = rounded.segments(row);
  for (int64_t k = 0; k < layer.depth; k += group) {
    const int64_t count = min(group, layer.depth - k);
    const float scale = round_group(x + k, count, rounded.codes(row) + k);
    for (int64_t done = 0; done < count; done += rounded.shape.length) (segment++)->scale = scale;
  }
  rounded.finish(row, layer);
}

inline void linear(const quantized::Layer& layer, const quantized::Linear::Problem& problem,
                   const cpu::Executor& executor) {
  const Segments shape(layer, layer.activation_group ? *layer.activation_group : 0);
  const int64_t blocks = ceil_div(layer.outputs, kBlock);
  const int64_t pass = rows_per_pass(shape);
  const bool worth_threads = problem.rows * layer.outputs * layer.depth >= kIntegerWorkForThreads;

  const auto run_rows = [&](int64_t begin, int64_t end, const cpu::Executor& within) {
    const RoundedRows rounded(shape, min(pass, end - begin));
    for (int64_t first = begin; first < end; first += pass) {
      const int64_t rows = min(pass, end - first);
      within.for_ranges(rows, rows * layer.depth >= 16384, [&](int64_t from, int64_t to) {
        for (int64_t row = from; row < to; ++row) {
          round_row(layer, problem.input + (first + row) * layer.depth, rounded, row);
        }
      });
      const IntegerProduct product{layer, rounded, problem.output + first * layer.outputs,
                                   layer.outputs};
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
