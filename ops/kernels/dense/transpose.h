// Moves the channels of images from first to last, or back.
#pragma once

#include "ops/kernels/dense/kernel.h"
#include "ops/kernels/gemm/matmul.h"

namespace jitney::JITNEY_ISA::panels {

// One square, in registers.
JITNEY_INLINE void transpose_square(const float* from, int64_t from_stride, float* to,
                                    int64_t to_stride) {
  constexpr int kSide = dense::Transpose::kLeast;
  using V = Vec<float, kSide>;
  V rows[kSide];
  V next[kSide];
  unrolled<kSide>([&](auto i) JITNEY_LAMBDA { rows[i] = load<V>(from + i * from_stride); });
  // Two rounds of interleaving transpose each quarter, and then two quarters change places.
  unrolled<2>([&](auto) JITNEY_LAMBDA {
    unrolled<4>([&](auto i) JITNEY_LAMBDA {
      constexpr int kFirst = i / 2 * 4 + i % 2;
      next[2 * i] = shuffle<[](int j) { return j / 4 * 4 + j % 4 / 2 + j % 2 * 8; }>(
          rows[kFirst], rows[kFirst + 2]);
      next[2 * i + 1] = shuffle<[](int j) { return j / 4 * 4 + j % 4 / 2 + j % 2 * 8 + 2; }>(
          rows[kFirst], rows[kFirst + 2]);
    });
    unrolled<kSide>([&](auto i) JITNEY_LAMBDA { rows[i] = next[i]; });
  });
  unrolled<4>([&](auto i) JITNEY_LAMBDA {
    store(to + i * to_stride, shuffle<[](int j) { return j + j / 4 * 4; }>(rows[i], rows[i + 4]));
    store(to + (i + 4) * to_stride,
          shuffle<[](int j) { return j + j / 4 * 4 + 4; }>(rows[i], rows[i + 4]));
  });
}

inline void transpose(const dense::Matrices& m, float* output, const cpu::Executor& executor) {
  constexpr int64_t kSide = dense::Transpose::kLeast;
  // Threads share square pieces. What does not divide joins the last piece, whose last square
  // overlaps the one before.
  constexpr int64_t kPiece = 64;
  const int64_t down = max<int64_t>(m.rows / kPiece, 1);
  const int64_t across = max<int64_t>(m.columns / kPiece, 1);
  const auto part = [&](int64_t begin, int64_t end) {
    const int64_t rows = m.rows;
    const int64_t columns = m.columns;
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t offset = piece / (down * across) * rows * columns;
      const int64_t y = down > across ? piece / across % down : piece % down;
      const int64_t x = down > across ? piece % across : piece / down % across;
      const int64_t bottom = y + 1 == down ? rows : (y + 1) * kPiece;
      const int64_t right = x + 1 == across ? columns : (x + 1) * kPiece;
      for (int64_t j = x * kPiece; j < right; j += kSide) {
        for (int64_t i = y * kPiece; i < bottom; i += kSide) {
          const int64_t row = min(i, bottom - kSide);
          const int64_t column = min(j, right - kSide);
          transpose_square(m.input + offset + row * columns + column, columns,
                           output + offset + column * rows + row, rows);
        }
      }
    }
  };
  executor.for_ranges(m.batch * down * across, m.batch * m.rows * m.columns >= kWorkForThreads / 8,
                      part);
}

}  // namespace jitney::JITNEY_ISA::panels
