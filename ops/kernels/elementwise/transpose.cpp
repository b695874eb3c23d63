#include "ops/kernels/elementwise/transpose.h"

#include "ops/kernels/isa/simd.h"

namespace jitney::JITNEY_ISA {
namespace {

// Transposes an 8x8 square in registers.
JITNEY_INLINE void transpose_square(const float* from, int64_t from_stride, float* to,
                                    int64_t to_stride) {
  constexpr int kSide = BatchTranspose::kMinSize;
  using V = Vec<float, kSide>;
  V rows[kSide];
  V next[kSide];
  unrolled<kSide>([&](auto i) JITNEY_LAMBDA { rows[i] = load<V>(from + i * from_stride); });
  // Two rounds of interleaving transpose each 4x4 quarter, and the stores swap the two quarters
  // that are off the diagonal.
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

void transpose_batch(const BatchTranspose::Problem& m, float* output,
                     const cpu::Executor& executor) {
  constexpr int64_t kSide = BatchTranspose::kMinSize;
  // The unit of work for threads is a square block. Leftover rows and columns join the last block,
  // whose last 8x8 square overlaps the previous square.
  constexpr int64_t kBlockSide = 64;
  constexpr int64_t kMinElementsForThreads = 25'000;
  const int64_t row_blocks = max<int64_t>(m.rows / kBlockSide, 1);
  const int64_t column_blocks = max<int64_t>(m.columns / kBlockSide, 1);
  const auto run_blocks = [&](int64_t begin, int64_t end) {
    const int64_t rows = m.rows;
    const int64_t columns = m.columns;
    for (int64_t block = begin; block < end; ++block) {
      const int64_t offset = block / (row_blocks * column_blocks) * rows * columns;
      const int64_t y =
          row_blocks > column_blocks ? block / column_blocks % row_blocks : block % row_blocks;
      const int64_t x =
          row_blocks > column_blocks ? block % column_blocks : block / row_blocks % column_blocks;
      const int64_t bottom = y + 1 == row_blocks ? rows : (y + 1) * kBlockSide;
      const int64_t right = x + 1 == column_blocks ? columns : (x + 1) * kBlockSide;
      for (int64_t j = x * kBlockSide; j < right; j += kSide) {
        for (int64_t i = y * kBlockSide; i < bottom; i += kSide) {
          const int64_t row = min(i, bottom - kSide);
          const int64_t column = min(j, right - kSide);
          transpose_square(m.input + offset + row * columns + column, columns,
                           output + offset + column * rows + row, rows);
        }
      }
    }
  };
  executor.for_ranges(m.batch * row_blocks * column_blocks,
                      m.batch * m.rows * m.columns >= kMinElementsForThreads, run_blocks);
}

}  // namespace
}  // namespace jitney::JITNEY_ISA

template <>
void jitney::BatchTranspose::run<jitney::JITNEY_ISA::kIsa>(const Problem& problem, float* output,
                                                           const cpu::Executor& executor) {
  JITNEY_ISA::transpose_batch(problem, output, executor);
}
