// Rows times packed weights.
#pragma once

#include "ops/kernels/elementwise/float_epilogue_simd.h"
#include "ops/kernels/gemm/matmul.h"

namespace jitney::JITNEY_ISA::panels {

constexpr int64_t kWidth = dense::panel_width(kIsa);
constexpr int kVectors = kWidth / kLanes;
constexpr int kRows = 6;
constexpr int64_t kMostRows = int64_t{16} * kRows;  // In a block.
// This many weights stay in L1. Blocks can then be low, and so go through memory almost in order.
constexpr int64_t kNearWeights = 8192;
constexpr int64_t kLowRows = int64_t{4} * kRows;
// The rounding error of a running sum grows with its length, so longer ones are split.
constexpr int64_t kMostTerms = 1024;
// This many sums may wait to be finished together.
constexpr int64_t kSums = kWidth > 32 ? kMostRows * kWidth : 4096;

// sums = left * panel, for at most kRows rows.
struct Tile {
  const float* left;
  int64_t left_stride;
  const float* panel;
  int64_t k_size;
  float* sums;  // Whole vectors are stored.
  int64_t sums_stride;
  // Weights that are needed next are fetched meanwhile, this many for each of the panel's rows.
  const float* ahead;
  int64_t ahead_step;
  // Where the sums go once they are finished, which is fetched too.
  const float* output;
  int64_t output_stride;
};

template <int Rows, int Vectors>
__attribute__((noinline)) void multiply(const Tile& tile) {
  // A small tile has too few sums to cover the FMA's latency, so it keeps several of each.
  constexpr int kWays = Rows * Vectors <= 2 ? 4 : Rows * Vectors <= 6 ? 2 : 1;
  F32 sum[kWays][Rows][Vectors] = {};
  const float* left[Rows];
  unrolled<Rows>([&](auto r) JITNEY_LAMBDA { left[r] = tile.left + r * tile.left_stride; });
  unrolled<Rows>([&](auto r) JITNEY_LAMBDA {
    for (int c = 0; c < Vectors * kLanes; c += 16)
      __builtin_prefetch(tile.output + r * tile.output_stride + c);
  });
  const float* panel = tile.panel;
  const auto step = [&](auto way, int64_t k) JITNEY_LAMBDA {
    F32 right[Vectors];
    unrolled<Vectors>([&](auto v) JITNEY_LAMBDA {
      right[v] = load<F32>(panel + v * kLanes);
      if constexpr (Rows > 1) pin(right[v]);
    });
    unrolled<Rows>([&](auto r) JITNEY_LAMBDA {
      const F32 value = splat<F32>(left[r][k]);
      unrolled<Vectors>(
          [&](auto v) JITNEY_LAMBDA { sum[way][r][v] = fma(value, right[v], sum[way][r][v]); });
    });
    panel += kWidth;
  };
  const int64_t k_size = tile.k_size;
  const int64_t ahead_step = tile.ahead_step;
  const float* ahead = tile.ahead;
  // With four steps of five rows, GCC regroups them and spills a sum.
  constexpr int kUnroll = Rows == 5 ? 2 : 4;
  int64_t k = 0;
  for (; k < k_size % kUnroll; ++k) step(std::integral_constant<int, 0>{}, k);
  for (; k < k_size; k += kUnroll) {
    unrolled<kUnroll>([&](auto i) JITNEY_LAMBDA {
      __builtin_prefetch(ahead, 0, 2);
      ahead += ahead_step;
      step(std::integral_constant<int, i % kWays>{}, k + i);
    });
  }

  float* sums = tile.sums;
  const int64_t stride = tile.sums_stride;
  unrolled<Rows>([&](auto r) JITNEY_LAMBDA {
    unrolled<Vectors>([&](auto v) JITNEY_LAMBDA {
      F32 total = sum[0][r][v];
      unrolled<kWays - 1>([&](auto way) JITNEY_LAMBDA { total += sum[way + 1][r][v]; });
      store(sums + r * stride + v * kLanes, total);
    });
  });
}

// The same as `multiply_tile`, summing each half of a deep tile by itself.
inline void multiply_in_halves(void (*multiply_tile)(const Tile&), const Tile& tile, int64_t rows,
                               int64_t vectors) {
  if (tile.k_size <= kMostTerms) return multiply_tile(tile);
  Tile half = tile;
  half.k_size = round_up(tile.k_size / 2, 4);
  multiply_in_halves(multiply_tile, half, rows, vectors);
  F32 rest[kRows][kVectors];
  half.left += half.k_size;
  half.panel += half.k_size * kWidth;
  half.ahead += half.k_size * tile.ahead_step;
  half.k_size = tile.k_size - half.k_size;
  half.sums = reinterpret_cast<float*>(rest);
  half.sums_stride = kWidth;
  multiply_in_halves(multiply_tile, half, rows, vectors);
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t v = 0; v < vectors; ++v) {
      float* sums = tile.sums + r * tile.sums_stride + v * kLanes;
      store(sums, load<F32>(sums) + rest[r][v]);
    }
  }
}

// The same for any number of rows and one panel's columns. `tile.ahead` is the next panel.
inline void multiply(Tile tile, int64_t rows, int64_t columns) {
  const int64_t tiles = ceil_div(rows, kRows);
  tile.ahead_step = kWidth / tiles;
  with_constant<1, kVectors>(ceil_div(columns, kLanes), [&](auto vectors) {
    // Tiles of equal height, since a low one is bound by its loads.
    const int64_t least = rows / tiles;
    const int64_t higher = rows % tiles;
    for (int64_t i = 0; i < tiles; ++i) {
      const int64_t height = least + (i < higher ? 1 : 0);
      with_constant<1, kRows>(height, [&](auto r) {
        if (tile.k_size <= kMostTerms) return multiply<r(), vectors()>(tile);
        multiply_in_halves(multiply<r(), vectors()>, tile, r(), vectors());
      });
      tile.left += height * tile.left_stride;
      tile.sums += height * tile.sums_stride;
      tile.output += height * tile.output_stride;
      tile.ahead += tile.ahead_step * tile.k_size;
    }
  });
}

// `rows_at(first, count, scratch)` gives those rows, contiguous. If `needs_im2col`, there is room
// for them in `scratch`.
template <class F>
void multiply_rows(int64_t rows, int64_t k_size, const float* weights,
                   const FloatEpilogue& epilogue, bool needs_im2col, const F& rows_at,
                   const cpu::Executor& executor) {
  const int64_t count = ceil_div(epilogue.outputs, kWidth);
  // A block of rows stays in L2 while the panels pass, unless it would have too few to repay them.
  const int64_t most = k_size * epilogue.outputs <= kNearWeights
                           ? kLowRows
                           : min(max<int64_t>(48 * 1024 / k_size / kRows, 9) * kRows, kMostRows);
  const int64_t tiles = ceil_div(rows, kRows);
  const int64_t blocks = ceil_div(rows, most);
  const int64_t span = min(count, kSums / (most * kWidth));  // In panels.
  const auto part = [&](int64_t begin, int64_t end) {
    const Buffer<float> scratch(needs_im2col ? min(most, rows) * k_size : 0);
    F32 block_sums[kSums / kLanes];
    auto* sums = reinterpret_cast<float*>(block_sums);
    for (int64_t block = begin / count; block * count < end; ++block) {
      const int64_t first = tiles * block / blocks * kRows;
      const int64_t height = min(tiles * (block + 1) / blocks * kRows, rows) - first;
      const float* left = rows_at(first, height, scratch.data());
      const int64_t last = min(end - block * count, count);
      for (int64_t from = max<int64_t>(begin - block * count, 0); from < last; from += span) {
        const int64_t to = min(from + span, last);
        for (int64_t i = from; i < to; ++i) {
          multiply({.left = left,
                    .left_stride = k_size,
                    .panel = weights + i * k_size * kWidth,
                    .k_size = k_size,
                    .sums = sums + (i - from) * kWidth,
                    .sums_stride = span * kWidth,
                    .ahead = weights + (i + 1 < last ? i + 1 : i) * k_size * kWidth,
                    .ahead_step = 0,
                    .output = epilogue.output + first * epilogue.outputs + i * kWidth,
                    .output_stride = epilogue.outputs},
                   height, min(kWidth, epilogue.outputs - i * kWidth));
        }
        apply_epilogue(epilogue, sums, span * kWidth, first, height, from * kWidth,
                       min(to * kWidth, epilogue.outputs) - from * kWidth);
      }
    }
  };
  executor.for_ranges(blocks * count, (rows + 1) * k_size * epilogue.outputs >= kWorkForThreads,
                      part);
}

}  // namespace jitney::JITNEY_ISA::panels
