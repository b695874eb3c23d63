// Checks for operators of torch's that trust their arguments' sizes.
#pragma once

#include <torch/csrc/jit/api/module.h>

namespace jitney::torchscript {

// nn.LSTM checks its input in Python, which a trace leaves out, and its CPU kernel then writes
// past the end of a state of the wrong size. Call this before anything runs the module.
void guard_unchecked_operators(const torch::jit::Module& module);

}  // namespace jitney::torchscript
