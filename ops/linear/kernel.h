// A float linear layer for few rows. BLAS packs the weights anew on each call, which then takes
// longer than the products. This reads them once, as they lie.
#pragma once

#include <cstdint>

#include "cpu/executor.h"
#include "cpu/isa.h"

namespace jitney::linear {

// Arrays are contiguous, and every size is at least 1.
struct Problem {
  int64_t rows, depth, outputs;
  const float* input;   // [rows, depth]
  const float* weight;  // [outputs, depth]
  const float* bias;    // [outputs], optional.
  float* output;        // [rows, outputs]
};

struct FewRows {
  template <cpu::Isa>
  static void run(const Problem&, const cpu::Executor&);
};

}  // namespace jitney::linear
