// Finds the tensors whose strides can change an answer. The engine gives every other tensor that
// it returns contiguous strides, whichever torch would have chosen.
#pragma once

#include <unordered_set>

#include "runtime/backends/torchscript/effects.h"

namespace jitney::torchscript {

// With `bit_exact`, the order in which torch sums a tensor's elements counts as an answer too.
std::unordered_set<const torch::jit::Value*> find_observed_strides(
    const std::vector<torch::jit::Graph*>& methods, const Effects& effects, bool bit_exact);

}  // namespace jitney::torchscript
