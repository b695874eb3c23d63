// A chain of elementwise operations on strided tensors, in one pass over memory.
#pragma once

#include "ops/kernels/elementwise/activation.h"
#include "ops/kernels/isa/executor.h"
#include "ops/kernels/isa/isa.h"

namespace jitney::kernels {

// Comparisons give 0 or 1, and `select` is `first != 0 ? second : third`.
enum class Operation : uint8_t {
  activation,
  add,
  subtract,
  multiply,
  divide,
  maximum,
  equal,
  not_equal,
  less,
  less_equal,
  select,
};

[[gnu::always_inline]] constexpr int operand_count(Operation operation) {
  return operation == Operation::activation ? 1 : operation == Operation::select ? 3 : 2;
}

struct Elementwise {
  static constexpr int kMaxRank = 10, kMaxInputs = 10, kMaxInstructions = 14;

  struct Instruction {
    Operation operation;
    // Input i is operand i, and the result of instruction i is operand kMaxInputs + i.
    uint8_t operands[3];
    ActivationFunction function;
  };

  // With no instruction, the output is a copy of input 0. Otherwise it is the last one's result.
  struct Problem {
    int input_count, instruction_count;
    Instruction instructions[kMaxInstructions];
    // At least 2. Blocks of the last two axes are processed together.
    int rank;
    int64_t sizes[kMaxRank];
    int64_t input_strides[kMaxInputs][kMaxRank];
    int64_t output_strides[kMaxRank];  // The last is 1.
  };

  template <cpu::Isa>
  static void run(const Problem& problem, const float* const* inputs, float* output,
                  const cpu::Executor& executor);
};

}  // namespace jitney::kernels
