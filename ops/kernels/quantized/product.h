// Rows of 8-bit activations times packed weights. Sums are exact integers on every instruction
// set; each segment's sum is then scaled and added in float.
#pragma once

#include "ops/kernels/quantized/tile.h"
#include "ops/kernels/quantized/wide_product.h"

namespace jitney::JITNEY_ISA {

inline void multiply_in_tiles(const IntegerProduct& p, int64_t rows, int64_t first_block,
                              int64_t end_block) {
  const int64_t lines = p.shape.padded_depth / kChunk * p.layer.bits;  // Of a block.
  // Tiles of equal height, since a low one is bound by its loads.
  const int64_t tiles = ceil_div(rows, kProductRows);
  const int64_t least = rows / tiles;
  const int64_t higher = rows % tiles;
  const int64_t step = tiles < kProductBlocks ? 0 : kProductBlocks * quantized::kLineBytes / tiles;
  with_constant<2, 8>(p.layer.bits, [&](auto bits) {
    const auto run_blocks = [&](auto blocks, int64_t block) {
      const int64_t next = max<int64_t>(min(block + blocks, end_block - kProductBlocks), 0);
      Ahead ahead{p.layer.tiles + next * lines * quantized::kLineBytes, step};
      for (int64_t i = 0, row = 0; i < tiles; ++i) {
        const int64_t height = least + (i < higher ? 1 : 0);
        with_constant<1, kProductRows>(
            height, [&](auto r) { integer_tile<bits(), r(), blocks()>(p, row, block, ahead); });
        row += height;
        if constexpr (blocks > 1) ahead.from += step * lines;
      }
    };
    int64_t block = first_block;
    for (; block + kProductBlocks <= end_block; block += kProductBlocks) {
      run_blocks(std::integral_constant<int, kProductBlocks>{}, block);
    }
    for (; block < end_block; ++block) run_blocks(std::integral_constant<int, 1>{}, block);
  });
}

// Computes the first `rows` rows of blocks [first_block, end_block).
inline void multiply_integers(const IntegerProduct& p, int64_t rows, int64_t first_block,
                              int64_t end_block) {
  if (kIsa == cpu::Isa::avx2 && p.layer.bits == 8 && rows >= WideProduct::kLeastRows) {
    const WideProduct wide(p, rows);
    for (int64_t block = first_block; block < end_block; ++block) wide.run(block);
  } else {
    multiply_in_tiles(p, rows, first_block, end_block);
  }
}

constexpr int64_t kMostRowsInPass = int64_t{16} * kProductRows;

// As many rows as stay in L2 while the weights stream past.
inline int64_t rows_per_pass(const Segments& shape) {
  constexpr int64_t kBytes = int64_t{kIsa >= cpu::Isa::avx512 ? 384 : 192} * 1024;
  constexpr int64_t kStep = kMostRowsInPass / 4;
  return min(max(kBytes / shape.padded_depth / kStep * kStep, kStep), kMostRowsInPass);
}

// How many of the rows that are `left` the next pass takes, so that none is much shorter.
inline int64_t next_pass(int64_t left, int64_t most) {
  return min(round_up(ceil_div(left, ceil_div(left, most)), kProductRows), left);
}

// Below this many multiply-adds, waking another thread costs more than it saves.
constexpr int64_t kIntegerWorkForThreads = 250'000;

}  // namespace jitney::JITNEY_ISA
