// The time steps of one direction of an LSTM or GRU layer. The products with the layer's input are
// computed beforehand, for all steps at once.
#pragma once

#include "ops/kernels/gemm/gemm.h"

namespace jitney::kernels {

struct Recurrence {
  // Gates are in torch's order: input, forget, candidate, output; or reset, update, candidate.
  enum class Cell : uint8_t { lstm, gru };

  struct Problem {
    Cell cell;
    bool reverse;
    int64_t steps, batch, hidden;
    const float* weights;  // Packed: [hidden] x [gates * hidden]
    const float* bias;     // Optional: [gates * hidden]
    // [steps, batch, gates * hidden]
    const float* input_gates;
    int64_t step_stride, sample_stride;
    const float *initial_hidden, *initial_cell;  // [batch, hidden]
    // [steps, batch, hidden]. For an LSTM, the last cell state follows as one more step.
    float* output;
  };

  [[gnu::always_inline]] static constexpr int64_t gate_count(Cell cell) {
    return cell == Cell::lstm ? 4 : 3;
  }
  [[gnu::always_inline]] static constexpr ScratchSize scratch(const Problem& p) {
    return {.shared = p.batch * gate_count(p.cell) * p.hidden};
  }

  template <cpu::Isa>
  static void run(const Problem& problem, float* scratch, const cpu::Executor& executor);
};

}  // namespace jitney::kernels
