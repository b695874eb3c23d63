// GEMM for the LLTM's small matrices, where a BLAS call would be mostly overhead. K is the
// dimension that a product sums over.
//
// The right-hand matrix is packed in panels: [K][kPanelVectors vectors], zero-padded.
#pragma once

#include "ops/kernels/isa/buffer.h"
#include "ops/kernels/isa/executor.h"
#include "ops/kernels/isa/simd.h"
#include "ops/kernels/isa/workers.h"

namespace jitney::JITNEY_ISA {

constexpr int kPanelVectors = 3;
template <class T>
constexpr int64_t kPanelWidth = kPanelVectors * kLanesOf<T>;
// The microkernel's rows: as many as leave registers for a row of the panel and one broadcast.
constexpr int kTileRows = kRegisters / 4;

// out = addend + left * panel, for one panel.
template <class T>
struct PanelProduct {
  const T* left;
  int64_t left_row_stride, left_k_stride;
  const T* panel;
  int64_t k_size;
  const T* addend;  // Null for zeros. A stride of 0 repeats one row.
  int64_t addend_stride;
  T* out;
  int64_t out_stride;
  int64_t columns = kPanelWidth<T>;
};

template <class T, int Rows, int Vectors>
__attribute__((noinline)) void multiply_tile(const PanelProduct<T>& p, int64_t row) {
  using V = Vec<T>;
  constexpr int kVectorSize = kSize<V>;
  // A small tile has too few accumulators to hide the FMA's latency, so it alternates two sets.
  constexpr int kAccumulatorSets = Rows * Vectors <= 4 ? 2 : 1;
  V sum[kAccumulatorSets][Rows][Vectors] = {};
  const T* left = p.left + row * p.left_row_stride;
  const T* panel = p.panel;
  const int64_t row_stride = p.left_row_stride;
  const int64_t k_stride = p.left_k_stride;
  const auto step = [&](auto set) JITNEY_LAMBDA {
    V right[Vectors];
    unrolled<Vectors>([&](auto v) JITNEY_LAMBDA {
      right[v] = load<V>(panel + v * kVectorSize);
      if constexpr (Rows > 1) pin(right[v]);
    });
    unrolled<Rows>([&](auto r) JITNEY_LAMBDA {
      const V value = splat<V>(left[r * row_stride]);
      unrolled<Vectors>([&](auto v) JITNEY_LAMBDA {
        sum[set][r][v] = fma(value, right[v], sum[set][r][v]);
        pin(sum[set][r][v]);
      });
    });
    left += k_stride;
    panel += kPanelWidth<T>;
  };
  for (int64_t pairs = p.k_size / 2; pairs > 0; --pairs) {
    step(std::integral_constant<int, 0>{});
    step(std::integral_constant<int, kAccumulatorSets - 1>{});
  }
  if (p.k_size % 2 != 0) step(std::integral_constant<int, 0>{});

  const int64_t columns = p.columns;
  const T* addend = p.addend == nullptr ? nullptr : p.addend + row * p.addend_stride;
  const int64_t addend_stride = p.addend_stride;
  T* out = p.out + row * p.out_stride;
  const int64_t out_stride = p.out_stride;
  unrolled<Rows>([&](auto r) JITNEY_LAMBDA {
    unrolled<Vectors>([&](auto v) JITNEY_LAMBDA {
      const int64_t count = v + 1 < Vectors ? kVectorSize : columns - v * kVectorSize;
      V total = sum[0][r][v];
      if constexpr (kAccumulatorSets == 2) total += sum[1][r][v];
      if (addend != nullptr) total += load<V>(addend + r * addend_stride + v * kVectorSize, count);
      store(out + r * out_stride + v * kVectorSize, total, count);
    });
  });
}

template <class T>
void multiply_panel(const PanelProduct<T>& p, int64_t rows) {
  with_constant<1, kPanelVectors>(ceil_div(p.columns, kLanesOf<T>), [&](auto vectors) {
    for (int64_t row = 0; row < rows; row += kTileRows) {
      with_constant<1, kTileRows>(min<int64_t>(kTileRows, rows - row), [&](auto height) {
        multiply_tile<T, height(), vectors()>(p, row);
      });
    }
  });
}

// Packs the first `columns` columns of a row-major matrix, up to one panel's width.
template <class T>
void pack_panel(const T* from, int64_t stride, int64_t k_size, int64_t columns, T* panel) {
  using V = Vec<T>;
  for (int64_t k = 0; k < k_size; ++k) {
    for (int64_t c = 0; c < min(columns, kPanelWidth<T>); c += kSize<V>) {
      store(panel + k * kPanelWidth<T> + c, load<V>(from + k * stride + c, columns - c));
    }
  }
}

template <class T>
struct Product {
  int64_t rows, columns, k_size;  // k_size is at least 1.
  const T* left;
  int64_t left_row_stride, left_k_stride;
  const T* right;  // Row-major.
  int64_t right_stride;
  T* out;  // Contiguous. Overwritten.
};

template <class T>
void multiply(const Product<T>& p, const cpu::Executor& executor) {
  // Cache blocking: kBlockK rows of a panel stay in L1, and kBlockRows rows of `left` in L2.
  constexpr int64_t kBlockK = 24 * 1024 / (kPanelVectors * kVectorBytes);
  constexpr int64_t kBlockRows = 192;
  const auto run_tiles = [&](int64_t first_tile, int64_t end_tile) {
    const int64_t end = min(end_tile * kTileRows, p.rows);
    const Buffer<T> panel(kBlockK * kPanelWidth<T>);
    for (int64_t k = 0; k < p.k_size; k += kBlockK) {
      const int64_t k_size = min(kBlockK, p.k_size - k);
      for (int64_t row = first_tile * kTileRows; row < end; row += kBlockRows) {
        for (int64_t c = 0; c < p.columns; c += kPanelWidth<T>) {
          const int64_t columns = min(kPanelWidth<T>, p.columns - c);
          pack_panel(p.right + k * p.right_stride + c, p.right_stride, k_size, columns,
                     panel.data());
          T* out = p.out + row * p.columns + c;
          multiply_panel<T>({.left = p.left + row * p.left_row_stride + k * p.left_k_stride,
                             .left_row_stride = p.left_row_stride,
                             .left_k_stride = p.left_k_stride,
                             .panel = panel.data(),
                             .k_size = k_size,
                             .addend = k == 0 ? nullptr : out,
                             .addend_stride = p.columns,
                             .out = out,
                             .out_stride = p.columns,
                             .columns = columns},
                            min(kBlockRows, end - row));
        }
      }
    }
  };
  executor.for_ranges(ceil_div(p.rows, kTileRows),
                      p.rows * p.columns * p.k_size >= kernels::kMinParallelWork, run_tiles);
}

// The horizontal sums of four vectors, as one vector.
template <class V>
JITNEY_INLINE Vec<Lane<V>, 4> sum_lanes(V a, V b, V c, V d) {
  if constexpr (sizeof(Lane<V>) != 4) {
    return Vec<Lane<V>, 4>{sum_lanes(a), sum_lanes(b), sum_lanes(c), sum_lanes(d)};
  } else {
    // Shuffles within groups of four lanes are the cheap ones, so those come first.
    const auto fold = [](V x, V y) JITNEY_LAMBDA {
      constexpr auto kEven = [](int i) { return i / 4 * 4 + i % 2 * 2 + i % 4 / 2 * kSize<V>; };
      return shuffle<kEven>(x, y) + shuffle<[](int i) { return decltype(kEven){}(i) + 1; }>(x, y);
    };
    const V all = fold(fold(a, b), fold(c, d));
    if constexpr (kSize<V> == 4) {
      return all;
    } else if constexpr (kSize<V> == 8) {
      return low_half(all) + high_half(all);
    } else {
      const auto half = low_half(all) + high_half(all);
      return low_half(half) + high_half(half);
    }
  }
}

constexpr int kDotRows = kRegisters == 32 ? 6 : 3;

// out[r][j] = dot(left[r], right[j]), for four unpacked rows of `right`. With few rows in `left`,
// this is faster than packing. Rows of `left` must be zero-padded to a whole vector.
template <class T, int Rows>
JITNEY_INLINE void dot_tile(const T* left, int64_t left_stride, const T* const* right,
                            int64_t k_size, T* out, int64_t out_stride, int64_t columns) {
  using V = Vec<T>;
  V sum[Rows][4] = {};
  const auto step = [&](int64_t k, int64_t count) JITNEY_LAMBDA {
    V values[Rows];
    unrolled<Rows>([&](auto r) JITNEY_LAMBDA {
      values[r] = load<V>(left + r * left_stride + k);
      pin(values[r]);
    });
    unrolled<4>([&](auto j) JITNEY_LAMBDA {
      V weights = load<V>(right[j] + k, count);
      if constexpr (Rows > 1) pin(weights);
      unrolled<Rows>([&](auto r) JITNEY_LAMBDA { sum[r][j] = fma(values[r], weights, sum[r][j]); });
    });
  };
  int64_t k = 0;
  for (; k + kSize<V> <= k_size; k += kSize<V>) step(k, kSize<V>);
  if (k < k_size) step(k, k_size - k);
  unrolled<Rows>([&](auto r) JITNEY_LAMBDA {
    store(out + r * out_stride, sum_lanes(sum[r][0], sum[r][1], sum[r][2], sum[r][3]), columns);
  });
}

}  // namespace jitney::JITNEY_ISA
