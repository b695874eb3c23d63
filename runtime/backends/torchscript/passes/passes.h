// Rewrites of a method's graph, which must be inlined and in eval mode. Each gives how many places
// it changed.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include "runtime/backends/torchscript/effects.h"

namespace jitney::torchscript {

// Makes constants of the attributes that no call can change. torch's own freezing takes a buffer
// that is written through a view for a constant. With `objects`, instances of classes become
// constants too.
int inline_attributes(torch::jit::Graph& graph, const torch::jit::Module& module,
                      const Attributes& state, bool objects = false);

// The rest need those constants to be folded (folding.h).
void remove_idle_dropout(torch::jit::Graph& graph);
int fuse_lltm_cells(torch::jit::Graph& graph);

}  // namespace jitney::torchscript
