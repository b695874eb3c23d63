// Interprets the instructions one block at a time. A block is small enough for its intermediate
// results to stay in L1, and large enough to hide the cost of interpreting.
#include "ops/kernels/elementwise/elementwise.h"

#include "ops/kernels/elementwise/activations.h"
#include "ops/kernels/elementwise/blocks.h"
#include "ops/kernels/isa/gather.h"
#include "ops/kernels/isa/workers.h"

namespace jitney::JITNEY_ISA {
namespace {

using kernels::Elementwise;
using kernels::Operation;

template <class F, class... Inputs>
JITNEY_INLINE void map_block(Rows<float> to, int64_t rows, int64_t columns, const F& function,
                             Inputs... from) {
  for (int64_t r = 0; r < rows; ++r) {
    int64_t c = 0;
    for (; c + 2 * kLanes <= columns; c += 2 * kLanes) {
      const F32 first = function(load<F32>(from.data + c)...);
      const F32 second = function(load<F32>(from.data + c + kLanes)...);
      store(to.data + c, first);
      store(to.data + c + kLanes, second);
    }
    for (; c < columns; c += kLanes) {
      store(to.data + c, function(load<F32>(from.data + c, columns - c)...), columns - c);
    }
    to.data += to.stride;
    ((from.data += from.stride), ...);
  }
}

void execute(const Elementwise::Instruction& instruction, const Rows<const float>* operands,
             Rows<float> to, int64_t rows, int64_t columns) {
  const auto operand = [&](int i) JITNEY_LAMBDA { return operands[instruction.operands[i]]; };
  const auto binary = [&](const auto& function) JITNEY_LAMBDA {
    map_block(to, rows, columns, function, operand(0), operand(1));
  };
  const auto truth = [](I32 holds) JITNEY_LAMBDA { return holds ? splat<F32>(1) : F32{}; };
  switch (instruction.operation) {
    case Operation::activation:
      return activate(instruction.function, operand(0), to, rows, columns);
    case Operation::add:
      return binary([](F32 a, F32 b) JITNEY_LAMBDA { return a + b; });
    case Operation::subtract:
      return binary([](F32 a, F32 b) JITNEY_LAMBDA { return a - b; });
    case Operation::multiply:
      return binary([](F32 a, F32 b) JITNEY_LAMBDA { return a * b; });
    case Operation::divide:
      return binary([](F32 a, F32 b) JITNEY_LAMBDA { return a / b; });
    case Operation::maximum:
      return binary([](F32 a, F32 b) JITNEY_LAMBDA { return max_or_nan(a, b); });
    case Operation::equal:
      return binary([&](F32 a, F32 b) JITNEY_LAMBDA { return truth(a == b); });
    case Operation::not_equal:
      return binary([&](F32 a, F32 b) JITNEY_LAMBDA { return truth(a != b); });
    case Operation::less:
      return binary([&](F32 a, F32 b) JITNEY_LAMBDA { return truth(a < b); });
    case Operation::less_equal:
      return binary([&](F32 a, F32 b) JITNEY_LAMBDA { return truth(a <= b); });
    case Operation::select:
      return map_block(
          to, rows, columns, [](F32 c, F32 a, F32 b) JITNEY_LAMBDA { return c != 0 ? a : b; },
          operand(0), operand(1), operand(2));
  }
}

// Copies a block of any strides into contiguous rows.
void copy_block(const float* from, int64_t row_stride, int64_t column_stride, Rows<float> to,
                int64_t rows, int64_t columns) {
  if (column_stride == 1) return activate({}, {from, row_stride}, to, rows, columns);
  if (column_stride == 0) {
    for (int64_t r = 0; r < rows; ++r) {
      const F32 value = splat<F32>(from[r * row_stride]);
      for_vectors(columns, [&](int64_t c, int64_t count)
                               JITNEY_LAMBDA { store(to.data + r * to.stride + c, value, count); });
    }
  } else if (row_stride == 1) {
    // NOLINTNEXTLINE(readability-suspicious-call-argument): the source has the axes swapped.
    transpose(from, column_stride, columns, rows, to.data, to.stride);
  } else {
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t c = 0; c < columns; ++c) {
        to.data[r * to.stride + c] = from[r * row_stride + c * column_stride];
      }
    }
  }
}

class BlockInterpreter {
 public:
  BlockInterpreter(const Elementwise::Problem& problem, const float* const* inputs, float* output)
      : p_(problem), inputs_(inputs), output_(output), row_axis_(problem.rank - 2) {
    bool transposes = false;
    for (int i = 0; i < p_.input_count; ++i) transposes |= p_.input_strides[i][row_axis_ + 1] > 1;
    const int64_t capacity = p_.instruction_count == 0 ? 4 * kBlockFloats : kBlockFloats;
    const int64_t columns = p_.sizes[row_axis_ + 1];
    // A transposition uses whole cache lines on both sides only if its blocks are nearly square.
    block_columns_ = min(columns, transposes && p_.sizes[row_axis_] > 1 ? 32 : capacity);
    block_rows_ = min(p_.sizes[row_axis_], capacity / block_columns_);
    column_blocks_ = ceil_div(columns, block_columns_);
    row_blocks_ = ceil_div(p_.sizes[row_axis_], block_rows_);
  }

  void run(const cpu::Executor& executor) const {
    int64_t blocks = row_blocks_ * column_blocks_;
    for (int axis = 0; axis < row_axis_; ++axis) blocks *= p_.sizes[axis];
    const int64_t work = blocks * block_rows_ * block_columns_ * (1 + p_.instruction_count / 2);
    executor.for_ranges(blocks, work >= kernels::kMinParallelElements,
                        [&](int64_t begin, int64_t end) { run_blocks(begin, end); });
  }

 private:
  static constexpr int64_t kBlockFloats = 512;
  static constexpr int kOperands = Elementwise::kMaxInputs + Elementwise::kMaxInstructions;

  void run_blocks(int64_t begin, int64_t end) const {
    const int rank = p_.rank;
    int64_t limits[Elementwise::kMaxRank];
    int64_t steps[Elementwise::kMaxRank];
    int64_t position[Elementwise::kMaxRank];  // Of the block's first element.
    for (int64_t axis = rank - 1, rest = begin; axis >= 0; --axis) {
      steps[axis] = axis == rank - 1 ? block_columns_ : axis == row_axis_ ? block_rows_ : 1;
      limits[axis] = p_.sizes[axis];
      const int64_t count = ceil_div(limits[axis], steps[axis]);
      position[axis] = rest % count * steps[axis];
      rest /= count;
    }
    const auto offset = [&](const int64_t* strides) JITNEY_LAMBDA {
      int64_t sum = 0;
      for (int axis = 0; axis < rank; ++axis) sum += position[axis] * strides[axis];
      return sum;
    };

    alignas(64) float buffers[kOperands][kBlockFloats + kernels::kLineFloats];
    Rows<const float> operands[kOperands];
    const float* buffered[Elementwise::kMaxInputs] = {};  // Where a buffer's whole block is from.
    // Short rows are put end to end, so that an instruction runs as one long loop.
    const bool is_flat = block_columns_ < 8 * kLanes;
    for (int64_t block = begin; block < end; ++block) {
      const int64_t rows = min(block_rows_, limits[row_axis_] - position[row_axis_]);
      const int64_t columns = min(block_columns_, limits[rank - 1] - position[rank - 1]);
      const Rows<float> output{output_ + offset(p_.output_strides), p_.output_strides[row_axis_]};
      for (int i = 0; i < p_.input_count; ++i) {
        const float* from = inputs_[i] + offset(p_.input_strides[i]);
        const int64_t row_stride = p_.input_strides[i][row_axis_];
        const int64_t column_stride = p_.input_strides[i][rank - 1];
        if (p_.instruction_count == 0) {
          copy_block(from, row_stride, column_stride, output, rows, columns);
        } else if (column_stride == 1 && (!is_flat || row_stride == columns || rows == 1)) {
          operands[i] = {from, row_stride};
        } else {
          if (buffered[i] != from || columns != block_columns_) {
            copy_block(from, row_stride, column_stride, {buffers[i], columns}, rows, columns);
          }
          buffered[i] = rows == block_rows_ && columns == block_columns_ ? from : nullptr;
          operands[i] = {buffers[i], columns};
        }
      }
      for (int i = 0; i < p_.instruction_count; ++i) {
        const int result = Elementwise::kMaxInputs + i;
        const bool is_last = i + 1 == p_.instruction_count;
        const bool is_one_row = is_flat && (!is_last || output.stride == columns);
        execute(p_.instructions[i], operands,
                is_last ? output : Rows<float>{buffers[result], columns}, is_one_row ? 1 : rows,
                is_one_row ? rows * columns : columns);
        operands[result] = {buffers[result], columns};
      }
      for (int axis = rank - 1; axis >= 0; --axis) {
        position[axis] += steps[axis];
        if (position[axis] < limits[axis]) break;
        position[axis] = 0;
      }
    }
  }

  const Elementwise::Problem& p_;
  const float* const* inputs_;
  float* output_;
  int row_axis_;
  int64_t block_rows_, block_columns_, row_blocks_, column_blocks_;
};

}  // namespace

}  // namespace jitney::JITNEY_ISA

template <>
void jitney::kernels::Elementwise::run<jitney::JITNEY_ISA::kIsa>(const Problem& problem,
                                                                 const float* const* inputs,
                                                                 float* output,
                                                                 const cpu::Executor& executor) {
  JITNEY_ISA::BlockInterpreter(problem, inputs, output).run(executor);
}

template <>
void jitney::kernels::activate_rows<jitney::JITNEY_ISA::kIsa>(const ActivationFunction& function,
                                                              Rows<const float> from,
                                                              Rows<float> to, int64_t rows,
                                                              int64_t columns) {
  using namespace JITNEY_ISA;
  if (from.stride == columns && to.stride == columns) columns *= rows, rows = 1;
  const F32 low = splat<F32>(function.low);
  const F32 high = splat<F32>(function.high);
  const auto apply = [&](const auto& of) JITNEY_LAMBDA { map_block(to, rows, columns, of, from); };
  switch (function.kind) {
    case Activation::none:
      return apply([](F32 x) JITNEY_LAMBDA { return x; });
    case Activation::clamp:
      return apply([=](F32 x) JITNEY_LAMBDA { return min(max(x, low), high); });
    case Activation::leaky_relu:
      return apply([=](F32 x) JITNEY_LAMBDA { return x > 0 ? x : x * low; });
    case Activation::elu:
      return apply([=](F32 x) JITNEY_LAMBDA { return x > 0 ? x : JITNEY_ISA::expm1(x) * low; });
    case Activation::gelu:
      return apply([](F32 x) JITNEY_LAMBDA { return gelu(x); });
    case Activation::gelu_tanh:
      return apply([](F32 x) JITNEY_LAMBDA { return gelu_tanh(x); });
    case Activation::silu:
      return apply([](F32 x) JITNEY_LAMBDA { return silu(x); });
    case Activation::mish:
      return apply([](F32 x) JITNEY_LAMBDA { return mish(x); });
    case Activation::hardswish:
      return apply([](F32 x) JITNEY_LAMBDA { return hardswish(x); });
    case Activation::hardsigmoid:
      return apply([](F32 x) JITNEY_LAMBDA { return hardsigmoid(x); });
    case Activation::sigmoid:
      return apply([](F32 x) JITNEY_LAMBDA { return sigmoid(x); });
    case Activation::tanh:
      return apply([](F32 x) JITNEY_LAMBDA { return JITNEY_ISA::tanh(x); });
    case Activation::exp:
      return apply([](F32 x) JITNEY_LAMBDA { return exp_full_range(x); });
    case Activation::erf:
      return apply([](F32 x) JITNEY_LAMBDA { return JITNEY_ISA::erf(x); });
    case Activation::sqrt:
      return apply([](F32 x) JITNEY_LAMBDA { return JITNEY_ISA::sqrt(x); });
    case Activation::abs:
      return apply([](F32 x) JITNEY_LAMBDA { return JITNEY_ISA::abs(x); });
  }
}
