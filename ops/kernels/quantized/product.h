// The integer matrix product: rows of 8-bit activations times packed weights. Each segment's sum is
// an exact integer on every instruction set, and is then scaled and accumulated in float.
#pragma once

#include "ops/kernels/quantized/microkernel.h"
#include "ops/kernels/quantized/wide_product.h"

namespace jitney::JITNEY_ISA {

inline void multiply_with_microkernel(const IntegerProduct& p, int64_t rows, int64_t first_block,
                                      int64_t end_block) {
  const int64_t lines = p.layout.padded_k_size / kChunk * p.layer.bits;  // In one block's weights.
  // Divides the rows evenly among the calls, since a call with few rows is limited by its loads.
  const int64_t calls = ceil_div(rows, kMicrokernelRows);
  const int64_t min_height = rows / calls;
  const int64_t taller_calls = rows % calls;
  const int64_t step =
      calls < kMicrokernelBlocks ? 0 : kMicrokernelBlocks * quantized::kLineBytes / calls;
  with_constant<2, 8>(p.layer.bits, [&](auto bits) {
    const auto run_blocks = [&](auto blocks, int64_t block) {
      const int64_t next = max<int64_t>(min(block + blocks, end_block - kMicrokernelBlocks), 0);
      Prefetch upcoming{p.layer.tiles + next * lines * quantized::kLineBytes, step};
      for (int64_t i = 0, row = 0; i < calls; ++i) {
        const int64_t height = min_height + (i < taller_calls ? 1 : 0);
        with_constant<1, kMicrokernelRows>(height, [&](auto r) {
          integer_microkernel<bits(), r(), blocks()>(p, row, block, upcoming);
        });
        row += height;
        if constexpr (blocks > 1) upcoming.from += step * lines;
      }
    };
    int64_t block = first_block;
    for (; block + kMicrokernelBlocks <= end_block; block += kMicrokernelBlocks) {
      run_blocks(std::integral_constant<int, kMicrokernelBlocks>{}, block);
    }
    for (; block < end_block; ++block) run_blocks(std::integral_constant<int, 1>{}, block);
  });
}

// Computes the first `rows` rows of blocks [first_block, end_block).
inline void multiply_integers(const IntegerProduct& p, int64_t rows, int64_t first_block,
                              int64_t end_block) {
  if (kIsa == cpu::Isa::avx2 && p.layer.bits == 8 && rows >= WideProduct::kMinRows) {
    const WideProduct wide(p, rows);
    for (int64_t block = first_block; block < end_block; ++block) wide.run(block);
  } else {
    multiply_with_microkernel(p, rows, first_block, end_block);
  }
}

constexpr int64_t kMaxRowsPerPass = int64_t{16} * kMicrokernelRows;

// The rows that one pass over the weights multiplies: as many as stay in L2 meanwhile.
inline int64_t rows_per_pass(const SegmentLayout& layout) {
  constexpr int64_t kBytes = int64_t{kIsa >= cpu::Isa::avx512 ? 384 : 192} * 1024;
  constexpr int64_t kStep = kMaxRowsPerPass / 4;
  return min(max(kBytes / layout.padded_k_size / kStep * kStep, kStep), kMaxRowsPerPass);
}

// Divides the remaining rows evenly, so that the last pass is not much shorter than the others.
inline int64_t rows_in_next_pass(int64_t remaining, int64_t max_rows) {
  return min(round_up(ceil_div(remaining, ceil_div(remaining, max_rows)), kMicrokernelRows),
             remaining);
}

// Below this many multiply-adds, waking another thread costs more than it saves.
constexpr int64_t kMinIntegerWorkForThreads = 250'000;

}  // namespace jitney::JITNEY_ISA
