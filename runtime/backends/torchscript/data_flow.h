// Finds where a graph turns its inputs' values, not just their sizes, into plain numbers.
#pragma once

#include <torch/csrc/jit/ir/ir.h>

#include "runtime/backends/torchscript/state.h"

namespace jitney::torchscript {

// The first such operator, or an empty string. Such a number may steer a branch, a loop or an
// index, and then a row's answer may depend on its batch in a way that no sampled check finds. The
// `state` holds the values of earlier inputs, so it counts as an input.
std::string find_data_branch(torch::jit::Graph& graph, const Attributes& state);

}  // namespace jitney::torchscript
