// Finds where a graph turns its inputs' values, not just their sizes, into plain numbers.
#pragma once

#include <torch/csrc/jit/ir/ir.h>

namespace jitney::torchscript {

// The first such operator, or an empty string. Such a number may steer a branch, a loop or an
// index, and then a row's answer may depend on its batch in a way that no sampled check finds.
std::string find_data_branch(torch::jit::Graph& graph);

}  // namespace jitney::torchscript
