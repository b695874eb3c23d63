// The LLTM's CPU kernels, for float and double. One step, with X = [h, x], is
//   [zi, zo, zg] = X W' + b    c += elu(zg) sigmoid(zi)    h = tanh(c) sigmoid(zo)
#pragma once

#include <cstdint>

#include "ops/kernels/isa/executor.h"
#include "ops/kernels/isa/isa.h"

namespace jitney::recurrent {

// The forward pass saves four vectors of `state` values for each step and sample, for the backward
// pass: the input gate, the output gate, the candidate and tanh(c).
constexpr int64_t kSavedParts = 4;

// Arrays are contiguous unless they have strides here. steps, batch and state are at least 1.
template <class T>
struct Problem {
  int64_t steps, batch, features, state;
  const T* input;  // [steps, batch, features]; the last dimension is contiguous.
  int64_t input_stride_t, input_stride_b;
  const T* weight;  // [3 state, state + features]
  const T* h;       // [batch, state]: the initial hidden state.
};

template <class T>
struct ForwardArrays {
  const T* bias;  // [3 state]
  T* c;           // [batch, state]: the initial cell state on entry, the final one on return.
  T* hs;          // [steps, batch, state]
  T* saved;       // [steps, batch, kSavedParts, state], optional.
};

template <class T>
struct BackwardArrays {
  const T* hs;
  const T* saved;
  const T* grad_hs;  // Optional.
  // [batch, state]: the gradients of the final state on entry, and of the initial state on return.
  T* grad_h;
  T* grad_c;
  T* grad_input;   // Optional, overwritten.
  T* grad_weight;  // Optional, overwritten.
  T* grad_bias;    // Overwritten.
};

struct Forward {
  template <cpu::Isa>
  static void run(const Problem<float>&, const ForwardArrays<float>&, const cpu::Executor&);
  template <cpu::Isa>
  static void run(const Problem<double>&, const ForwardArrays<double>&, const cpu::Executor&);
};

struct Backward {
  template <cpu::Isa>
  static void run(const Problem<float>&, const BackwardArrays<float>&, const cpu::Executor&);
  template <cpu::Isa>
  static void run(const Problem<double>&, const BackwardArrays<double>&, const cpu::Executor&);
};

}  // namespace jitney::recurrent
