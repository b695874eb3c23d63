// torch's reductions round differently, and some far worse, when the channels come last in memory.
#pragma once

#include <torch/csrc/jit/ir/ir.h>

#include <unordered_set>

namespace jitney::torchscript {

// The values whose layout may reach an operator that is not known to be as accurate in any layout.
// With `exact`, that is any operator not known to give the very same bits.
std::unordered_set<const torch::jit::Value*> find_layout_sensitive(torch::jit::Graph& graph,
                                                                   bool exact);

}  // namespace jitney::torchscript
