// Puts jitney's kernels in the place of torch's, where they are faster.
#pragma once

#include <torch/csrc/jit/api/module.h>

namespace jitney::torchscript {

// Call this before anything runs the module.
void use_faster_operators(const torch::jit::Module& module);

}  // namespace jitney::torchscript
