// Transposes a batch of matrices, which converts images between channels-first and channels-last.
#pragma once

#include <cstdint>

#include "ops/kernels/isa/executor.h"
#include "ops/kernels/isa/isa.h"

namespace jitney {

struct BatchTranspose {
  static constexpr int kMinSize = 8;  // The fewest rows, and the fewest columns, that it accepts.

  struct Problem {
    int64_t batch, rows, columns;
    const float* input;  // [batch, rows, columns]
  };
  // `output` is [batch, columns, rows].
  template <cpu::Isa>
  static void run(const Problem& problem, float* output, const cpu::Executor& executor);
};

}  // namespace jitney
