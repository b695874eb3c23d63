#include "linear/kernel.h"

#include "cpu/gather.h"
#include "cpu/matmul.h"

namespace jitney::JITNEY_ISA {
namespace {

using linear::Problem;

// Outputs that are finished together.
constexpr int64_t kBlock = 16;
constexpr int64_t kWidth = kPanelWidth<float>;

// Calls body(first, count) for each block of outputs, and then adds the block's bias.
template <class F>
void for_blocks(const Problem& p, const cpu::Executor& executor, const F& body) {
  const bool worth_threads = (p.rows + 1) * p.depth * p.outputs >= kWorkForThreads;
  executor.for_ranges(ceil_div(p.outputs, kBlock), worth_threads, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kBlock; first < min(end * kBlock, p.outputs); first += kBlock) {
      const int64_t count = min(kBlock, p.outputs - first);
      body(first, count);
      for (int64_t row = 0; row < p.rows && p.bias != nullptr; ++row) {
        for (int64_t j = 0; j < count; j += kLanes) {
          float* at = p.output + row * p.outputs + first + j;
          store(at, load<F32>(at, count - j) + load<F32>(p.bias + first + j, count - j), count - j);
        }
      }
    }
  });
}

// The lanes run along the depth.
void by_dots(const Problem& p, const cpu::Executor& executor) {
  const int64_t stride = round_up(p.depth, kLanes);
  const Buffer<float> x(p.rows * stride);
  for (int64_t row = 0; row < p.rows; ++row) {
    store(x.data() + (row + 1) * stride - kLanes, F32{});
    std::memcpy(x.data() + row * stride, p.input + row * p.depth, p.depth * sizeof(float));
  }
  for_blocks(p, executor, [&](int64_t first, int64_t count) {
    for (int64_t j = first; j < first + count; j += 4) {
      const float* weights[4];
      JITNEY_UNROLL
      for (int i = 0; i < 4; ++i) weights[i] = p.weight + min(j + i, p.outputs - 1) * p.depth;
      for (int64_t row = 0; row < p.rows; row += kDotRows) {
        with_constant<1, kDotRows>(min<int64_t>(kDotRows, p.rows - row), [&](auto rows) {
          dot_tile<float, rows()>(x.data() + row * stride, stride, weights, p.depth,
                                  p.output + row * p.outputs + j, p.outputs,
                                  min<int64_t>(4, p.outputs - j));
        });
      }
    }
  });
}

// The lanes run along the rows: the input is packed, and the weights are broadcast.
void by_panels(const Problem& p, const cpu::Executor& executor) {
  const int64_t vectors = ceil_div(p.rows, kLanes);
  const int64_t count = ceil_div(vectors, kPanelVectors);
  // Panels of equal width, since one of a single vector is bound by its loads.
  const auto first_row = [&](int64_t panel) {
    return min(vectors * panel / count * kLanes, p.rows);
  };
  const Buffer<float> panels(count * p.depth * kWidth);
  std::memset(panels.data() + (count - 1) * p.depth * kWidth, 0, p.depth * kWidth * sizeof(float));
  for (int64_t i = 0; i < count; ++i) {
    transpose(p.input + first_row(i) * p.depth, p.depth, first_row(i + 1) - first_row(i), p.depth,
              panels.data() + i * p.depth * kWidth, kWidth);
  }
  for_blocks(p, executor, [&](int64_t first, int64_t outputs) {
    float sums[kBlock * kWidth];
    for (int64_t i = 0; i < count; ++i) {
      const int64_t rows = first_row(i + 1) - first_row(i);
      multiply_panel<float>({.left = p.weight + first * p.depth,
                             .left_row_stride = p.depth,
                             .left_depth_stride = 1,
                             .panel = panels.data() + i * p.depth * kWidth,
                             .depth = p.depth,
                             .start = nullptr,
                             .start_stride = 0,
                             .out = sums,
                             .out_stride = kWidth,
                             .columns = rows},
                            outputs);
      transpose(sums, kWidth, outputs, rows, p.output + first_row(i) * p.outputs + first,
                p.outputs);
    }
  });
}

}  // namespace
}  // namespace jitney::JITNEY_ISA

template <>
void jitney::linear::FewRows::run<jitney::JITNEY_ISA::kIsa>(const Problem& problem,
                                                            const cpu::Executor& executor) {
  namespace isa = jitney::JITNEY_ISA;
  (problem.rows <= 3 * isa::kLanes / 2 ? isa::by_dots : isa::by_panels)(problem, executor);
}
