// Finds the in-place operators that could as well return a new tensor.
#pragma once

#include <torch/csrc/jit/ir/ir.h>

namespace jitney::torchscript {

// Marks each in-place operator whose target is a new tensor that nothing else can see afterwards,
// as in `relu_(conv2d(x))`. See is_private_write() in passes/nodes.h.
void mark_private_writes(torch::jit::Graph& graph);

}  // namespace jitney::torchscript
