// Rows of 8-bit activations times packed weights. Sums are exact integers on every instruction
// set; each segment's sum is then scaled and added in float.
#pragma once

#include "cpu/activations.h"
#include "quantized/tile.h"
#include "quantized/wide_product.h"

namespace jitney::JITNEY_ISA {

inline void activate(quantized::Activation activation, float* values, int64_t count) {
  const auto apply = [&](const auto& function) JITNEY_LAMBDA {
    for (int64_t i = 0; i < count; i += kLanes) {
      store(values + i, function(load<F32>(values + i, count - i)), count - i);
    }
  };
  switch (activation) {
    case quantized::Activation::none:
      return;
    case quantized::Activation::relu:
      return apply([](F32 x) JITNEY_LAMBDA { return max(x, F32{}); });
    case quantized::Activation::relu6:
      return apply([](F32 x) JITNEY_LAMBDA { return min(max(x, F32{}), splat<F32>(6)); });
    case quantized::Activation::gelu:
      return apply([](F32 x) JITNEY_LAMBDA { return gelu(x); });
    case quantized::Activation::gelu_tanh:
      return apply([](F32 x) JITNEY_LAMBDA { return gelu_tanh(x); });
    case quantized::Activation::silu:
      return apply([](F32 x) JITNEY_LAMBDA { return silu(x); });
  }
}

inline void multiply_in_tiles(const IntegerProduct& p, int64_t rows, int64_t first_block,
                              int64_t end_block) {
  with_constant<2, 8>(p.layer.bits, [&](auto bits) {
    const auto run_blocks = [&](auto blocks, int64_t block) {
      for (int64_t row = 0; row < rows; row += kProductRows) {
        with_constant<1, kProductRows>(min<int64_t>(kProductRows, rows - row), [&](auto height) {
          integer_tile<bits(), height(), blocks()>(p, row, block);
        });
      }
    };
    int64_t block = first_block;
    for (; block + kProductBlocks <= end_block; block += kProductBlocks) {
      run_blocks(std::integral_constant<int, kProductBlocks>{}, block);
    }
    for (; block < end_block; ++block) run_blocks(std::integral_constant<int, 1>{}, block);
  });
}

// Computes the first `rows` rows of blocks [first_block, end_block), with the activation.
inline void multiply_integers(const IntegerProduct& p, int64_t rows, int64_t first_block,
                              int64_t end_block) {
  if (kIsa == cpu::Isa::avx2 && p.layer.bits == 8 && rows >= WideProduct::kLeastRows) {
    const WideProduct wide(p, rows);
    for (int64_t block = first_block; block < end_block; ++block) wide.run(block);
  } else {
    multiply_in_tiles(p, rows, first_block, end_block);
  }
  const int64_t first = first_block * kBlock;
  for (int64_t row = 0; row < rows; ++row) {
    activate(p.layer.activation, p.output + row * p.output_stride + first,
             min(end_block * kBlock, p.layer.outputs) - first);
  }
}

// As many rows as stay in L2 while the weights stream past.
inline int64_t rows_per_pass(const Segments& shape) {
  return min<int64_t>(max<int64_t>(192 * 1024 / shape.padded_depth / 16 * 16, 16), 64);
}

// Below this many multiply-adds, waking another thread costs more than it saves.
constexpr int64_t kIntegerWorkForThreads = 250'000;

}  // namespace jitney::JITNEY_ISA
