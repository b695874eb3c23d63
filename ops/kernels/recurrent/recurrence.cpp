#include "ops/kernels/recurrent/recurrence.h"

#include "ops/kernels/elementwise/activations.h"
#include "ops/kernels/gemm/panel.h"

namespace jitney::JITNEY_ISA::recurrence {
namespace {

using gemm::kWidth;
using kernels::Recurrence;

constexpr int64_t kBlockRows = 96;

// Computes the panels [begin, end) of gates = hidden * weights + bias. Steps alternate their order,
// so that each starts with the weights that the last one left in the cache.
void multiply_panels(const Recurrence::Problem& p, const float* hidden, float* gates, int64_t begin,
                     int64_t end, bool backwards) {
  const int64_t columns = Recurrence::gate_count(p.cell) * p.hidden;
  int64_t hidden_rows[kBlockRows];
  int64_t gate_rows[kBlockRows];
  gemm::fill_offsets(hidden_rows, min(p.batch, kBlockRows), p.hidden);
  gemm::fill_offsets(gate_rows, min(p.batch, kBlockRows), columns);
  const int64_t step = backwards ? -kWidth : kWidth;
  for (int64_t row = 0; row < p.batch; row += kBlockRows) {
    int64_t column = (backwards ? end - 1 : begin) * kWidth;
    for (int64_t left = end - begin; left > 0; --left, column += step) {
      const bool prefetches = left > 1 && p.batch > 2;
      gemm::multiply_panel(
          {.input = hidden + row * p.hidden,
           .input_rows = hidden_rows,
           .run_length = p.hidden,
           .panel = p.weights + column * p.hidden,
           .columns = min(kWidth, columns - column),
           .output = gates + row * columns + column,
           .output_rows = gate_rows,
           .epilogue = {{.bias = p.bias}, column, 0},
           .next_panel = prefetches ? p.weights + (column + step) * p.hidden : nullptr},
          min(kBlockRows, p.batch - row));
    }
  }
}

// One sample's step. `state` is its previous cell state for an LSTM, and hidden state for a GRU.
void update(const Recurrence::Problem& p, const float* from_input, const float* from_hidden,
            const float* state, float* hidden, float* cell) {
  const int64_t size = p.hidden;
  for_vectors(size, [&](int64_t c, int64_t count) JITNEY_LAMBDA {
    const auto at = [&](const float* row, int64_t gate)
                        JITNEY_LAMBDA { return load<F32>(row + gate * size + c, count); };
    const auto gate = [&](int i)
                          JITNEY_LAMBDA { return sigmoid(at(from_input, i) + at(from_hidden, i)); };
    if (p.cell == Recurrence::Cell::lstm) {
      const F32 next =
          gate(1) * at(state, 0) + gate(0) * tanh(at(from_input, 2) + at(from_hidden, 2));
      store(cell + c, next, count);
      store(hidden + c, gate(3) * tanh(next), count);
    } else {
      const F32 candidate = tanh(at(from_input, 2) + gate(0) * at(from_hidden, 2));
      store(hidden + c, (at(state, 0) - candidate) * gate(1) + candidate, count);
    }
  });
}

void run_steps(const Recurrence::Problem& p, float* gates, const cpu::Executor& executor) {
  const int64_t columns = Recurrence::gate_count(p.cell) * p.hidden;
  const int64_t state_size = p.batch * p.hidden;
  const bool is_lstm = p.cell == Recurrence::Cell::lstm;
  float* cells = p.output + p.steps * state_size;
  const float* previous = p.initial_hidden;
  for (int64_t i = 0; i < p.steps; ++i) {
    const int64_t step = p.reverse ? p.steps - 1 - i : i;
    float* hidden = p.output + step * state_size;
    executor.for_ranges(ceil_div(columns, kWidth),
                        (p.batch + 2) * columns * p.hidden >= kernels::kMinParallelWork,
                        [&](int64_t begin, int64_t end) {
                          multiply_panels(p, previous, gates, begin, end, i % 2 != 0);
                        });
    const float* state = !is_lstm ? previous : i == 0 ? p.initial_cell : cells;
    const auto update_samples = [&](int64_t begin, int64_t end) {
      for (int64_t b = begin; b < end; ++b) {
        update(p, p.input_gates + step * p.step_stride + b * p.sample_stride, gates + b * columns,
               state + b * p.hidden, hidden + b * p.hidden,
               is_lstm ? cells + b * p.hidden : nullptr);
      }
    };
    executor.for_ranges(p.batch, 8 * state_size >= kernels::kMinParallelElements, update_samples);
    previous = hidden;
  }
}

}  // namespace
}  // namespace jitney::JITNEY_ISA::recurrence

template <>
void jitney::kernels::Recurrence::run<jitney::JITNEY_ISA::kIsa>(const Problem& problem,
                                                                float* scratch,
                                                                const cpu::Executor& executor) {
  JITNEY_ISA::recurrence::run_steps(problem, scratch, executor);
}
