// Blocks a product for the caches. A block of rows, cut to a range of K, stays in L2 while the
// panels stream past it; the next panel is prefetched during the current one.
#include "ops/kernels/gemm/gemm.h"

#include "ops/kernels/gemm/panel.h"

namespace jitney::JITNEY_ISA::gemm {
namespace {

using kernels::RowGrid;

constexpr int64_t kMaxBlockRows = int64_t{32} * kRows;
// The floats of the input in one block: half of the smallest L2 that has each instruction set.
constexpr int64_t kBlockInputs = kIsa >= cpu::Isa::avx512 ? 96 * 1024 : 64 * 1024;
// The rounding error of a running sum grows with its length, so K is cut for accuracy too.
constexpr int64_t kMaxBlockK = 1024;
// So few weights stay in L1. Blocks can then be low, and go through memory almost in order.
constexpr int64_t kL1Weights = 6144;

// a / b for a >= 0 and b > 0. Before Ice Lake, a division of 64 bits takes as long as a small tile.
JITNEY_INLINE int64_t quotient(int64_t a, int64_t b) {
  if ((a | b) >> 32 != 0) return a / b;
  return static_cast<uint32_t>(a) / static_cast<uint32_t>(b);
}

// Like Executor::for_ranges, for cores of unequal speed, as when one shares its units with another
// thread. Each thread does most of an even share, and the rest goes in pieces to whoever is free.
template <class F>
void for_balanced_ranges(const cpu::Executor& executor, int64_t count, int64_t work,
                         const F& body) {
  constexpr int64_t kPieces = 3;
  const int64_t threads = executor.threads;
  if (threads == 1 || count < 4 * threads || work < 8 * threads * kernels::kMinParallelWork) {
    return executor.for_ranges(count, work >= kernels::kMinParallelWork, body);
  }
  const auto run = [&](int64_t share, int64_t first_tenth, int64_t last_tenth) {
    const int64_t begin = count * (10 * share + first_tenth) / (10 * threads);
    const int64_t end = count * (10 * share + last_tenth) / (10 * threads);
    if (begin < end) body(begin, end);
  };
  int64_t next_piece = 0;
  executor.for_ranges(threads, true, [&](int64_t first, int64_t last) {
    for (int64_t share = first; share < last; ++share) run(share, 0, 10 - kPieces);
    for (int64_t piece = 0;
         (piece = __atomic_fetch_add(&next_piece, 1, __ATOMIC_RELAXED)) < kPieces * threads;) {
      const int64_t tenth = 10 - kPieces + piece / threads;
      run(piece % threads, tenth, tenth + 1);
    }
  });
}

class BlockedProduct {
 public:
  explicit BlockedProduct(const kernels::Gemm::Problem& problem)
      : p_(problem),
        k_size_(p_.tap_count * p_.run_length),
        panels_(ceil_div(p_.columns, kWidth)),
        group_weights_(k_size_ / p_.fold * round_up(p_.columns, kLanes)) {
    for (const int64_t size : p_.rows.sizes) rows_ *= size;
    // A block of K is some whole runs, or a part of one.
    block_run_ = round_up(ceil_div(p_.run_length, ceil_div(p_.run_length, kMaxBlockK)), 4);
    const int64_t most_taps = block_run_ < p_.run_length ? 1 : kMaxBlockK / p_.run_length;
    block_taps_ = ceil_div(p_.tap_count, ceil_div(p_.tap_count, most_taps));
    const int64_t most_rows = k_size_ * p_.columns <= kL1Weights
                                  ? int64_t{16} * kRows
                                  : kBlockInputs / (block_run_ * block_taps_) / kRows * kRows;
    tiles_ = ceil_div(rows_, kRows);
    blocks_ = ceil_div(rows_, min(most_rows, kMaxBlockRows));
  }

  void run(const cpu::Executor& executor) const {
    const int64_t columns = p_.groups * panels_;  // In panels.
    const int64_t work = (rows_ + 2) * p_.groups * group_weights_;
    // Threads divide the larger operand, so that each reads only its part of it.
    if (p_.columns > rows_ && columns >= 8 * executor.threads) {
      return for_balanced_ranges(executor, columns, work, [&](int64_t begin, int64_t end) {
        for (int64_t block = 0; block < blocks_; ++block) multiply_block(block, begin, end);
      });
    }
    for_balanced_ranges(executor, blocks_ * columns, work, [&](int64_t begin, int64_t end) {
      for (int64_t block = begin / columns; block * columns < end; ++block) {
        multiply_block(block, max<int64_t>(begin - block * columns, 0),
                       min(end - block * columns, columns));
      }
    });
  }

 private:
  struct Block {
    int64_t rows;
    int64_t input[kMaxBlockRows], output[kMaxBlockRows];  // The offsets of each row.
  };

  void locate_rows(int64_t first, Block& block) const {
    const RowGrid& grid = p_.rows;
    constexpr int kLast = RowGrid::kRank - 1;
    for (int64_t done = 0; done < block.rows;) {
      int64_t input = 0;
      int64_t output = 0;
      int64_t count = block.rows - done;
      int64_t rest = first + done;
      for (int axis = kLast; axis == kLast || rest > 0; --axis) {
        const int64_t outer = rest < grid.sizes[axis] ? 0 : quotient(rest, grid.sizes[axis]);
        const int64_t index = rest - outer * grid.sizes[axis];
        if (axis == kLast) count = min(count, grid.sizes[axis] - index);
        input += index * grid.input_strides[axis];
        output += index * grid.output_strides[axis];
        rest = outer;
      }
      const int64_t input_step = grid.input_strides[kLast];
      const int64_t output_step = grid.output_strides[kLast];
      for (const int64_t end = done + count; done < end; ++done) {
        block.input[done] = input;
        block.output[done] = output;
        input += input_step, output += output_step;
      }
    }
  }

  // `begin` and `end` count the panels of all groups.
  void multiply_block(int64_t index, int64_t begin, int64_t end) const {
    Block block;
    const int64_t first = quotient(tiles_ * index, blocks_) * kRows;
    block.rows = min(quotient(tiles_ * (index + 1), blocks_) * kRows, rows_) - first;
    locate_rows(first, block);
    for (int64_t group = quotient(begin, panels_); group * panels_ < end; ++group) {
      for (int64_t tap = 0; tap < p_.tap_count; tap += block_taps_) {
        for (int64_t k = 0; k < p_.run_length; k += block_run_) {
          multiply_range(block, group, tap, k, max<int64_t>(begin - group * panels_, 0) * kWidth,
                         min((end - group * panels_) * kWidth, p_.columns));
        }
      }
    }
  }

  // Adds the terms of one block of K to the columns [begin, end) of a group.
  void multiply_range(const Block& block, int64_t group, int64_t tap, int64_t k, int64_t begin,
                      int64_t end) const {
    const int64_t first_k = tap * p_.run_length + k;
    const auto panel_at = [&](int64_t column) JITNEY_LAMBDA {
      return p_.weights + group * group_weights_ + column * k_size_ +
             first_k / p_.fold * panel_stride(p_.columns - column);
    };
    PanelProduct product{.input = p_.input + group * p_.run_length + k,
                         .input_rows = block.input,
                         .taps = p_.taps + tap,
                         .tap_count = min(block_taps_, p_.tap_count - tap),
                         .run_length = min(block_run_, p_.run_length - k),
                         .panel = nullptr,
                         .columns = 0,
                         .output = nullptr,
                         .output_rows = block.output,
                         .accumulates = first_k > 0,
                         .fold = p_.fold};
    const bool completes = first_k + product.tap_count * product.run_length == k_size_;
    const bool activates = completes && needs_second_pass(p_.epilogue.activation);
    // As many columns as are still in L1 when the activation reads them.
    const int64_t activation_columns = activates ? max<int64_t>(64, quotient(4096, block.rows)) : 0;
    int64_t activated = begin;
    for (int64_t column = begin; column < end; column += kWidth) {
      const int64_t channel = group * p_.columns + column;
      product.panel = panel_at(column);
      product.next_panel = column + kWidth < end ? panel_at(column + kWidth) : nullptr;
      product.columns = min(kWidth, end - column);
      product.output = p_.output + channel;
      if (completes) product.epilogue = {p_.epilogue, channel, channel};
      multiply_panel(product, block.rows);
      const int64_t done = column + product.columns;
      if (activates && (done == end || done - activated >= activation_columns)) {
        activate_columns(block, group * p_.columns + activated, done - activated);
        activated = done;
      }
    }
  }

  void activate_columns(const Block& block, int64_t channel, int64_t columns) const {
    const int64_t stride = p_.rows.output_strides[RowGrid::kRank - 1];
    for (int64_t row = 0, end = 1; row < block.rows; row = end++) {
      while (end < block.rows && block.output[end] == block.output[end - 1] + stride) ++end;
      activate_in_place(p_.epilogue.activation, {p_.output + block.output[row] + channel, stride},
                        end - row, columns);
    }
  }

  const kernels::Gemm::Problem& p_;
  int64_t k_size_, panels_, group_weights_;
  int64_t rows_ = 1, tiles_, blocks_, block_taps_, block_run_;
};

void multiply_batches(const kernels::BatchedGemm::Problem& p, float* scratch,
                      const cpu::Executor& executor) {
  const int64_t panels = ceil_div(p.columns, kWidth);
  const int64_t tasks = p.outer * p.inner * panels;
  const auto part = [&](int64_t worker, int64_t begin, int64_t end) {
    float* panel = scratch + kernels::BatchedGemm::scratch(p, kIsa).worker_offset(worker);
    int64_t left_rows[kMaxBlockRows];
    int64_t output_rows[kMaxBlockRows];
    fill_offsets(left_rows, min(p.rows, kMaxBlockRows), p.left.row_stride);
    fill_offsets(output_rows, min(p.rows, kMaxBlockRows), p.output.row_stride);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t outer = task / panels / p.inner;
      const int64_t inner = task / panels % p.inner;
      const int64_t column = task % panels * kWidth;
      const int64_t columns = min(kWidth, p.columns - column);
      pack_panel(p.right.at(outer, inner) + column * p.right.column_stride, p.right.row_stride,
                 p.right.column_stride, p.k_size, columns, panel);
      for (int64_t k = 0; k < p.k_size; k += kMaxBlockK) {
        for (int64_t row = 0; row < p.rows; row += kMaxBlockRows) {
          multiply_panel({.input = p.left.at(outer, inner) + row * p.left.row_stride + k,
                          .input_rows = left_rows,
                          .run_length = min(kMaxBlockK, p.k_size - k),
                          .panel = panel + k * panel_stride(columns),
                          .columns = columns,
                          .output = p.output.at(outer, inner) + row * p.output.row_stride + column,
                          .output_rows = output_rows,
                          .accumulates = k > 0},
                         min(kMaxBlockRows, p.rows - row));
        }
      }
    }
  };
  const int64_t work = tasks * kWidth * p.rows * p.k_size;
  kernels::for_workers(executor, tasks, work >= kernels::kMinParallelWork, part);
}

}  // namespace
}  // namespace jitney::JITNEY_ISA::gemm

namespace jitney::kernels {

template <>
void Gemm::run<JITNEY_ISA::kIsa>(const Problem& problem, const cpu::Executor& executor) {
  JITNEY_ISA::gemm::BlockedProduct(problem).run(executor);
}

template <>
void BatchedGemm::run<JITNEY_ISA::kIsa>(const Problem& problem, float* scratch,
                                        const cpu::Executor& executor) {
  JITNEY_ISA::gemm::multiply_batches(problem, scratch, executor);
}

}  // namespace jitney::kernels
