// Checks for operators of torch's that trust their arguments' sizes.
#pragma once

#include <torch/csrc/jit/ir/ir.h>

namespace jitney::torchscript {

// nn.LSTM checks its input in Python, which a trace leaves out, and its CPU kernel then writes
// past the end of a state of the wrong size. Call this on each node before it runs.
void guard_unchecked_operator(torch::jit::Node* node);

}  // namespace jitney::torchscript
