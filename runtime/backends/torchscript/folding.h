// Constant folding and dead code removal. torch's own passes trust operators' schemas, and so drop
// or repeat a write that goes through a hidden alias, such as the result of dropout in eval mode.
#pragma once

#include <torch/csrc/jit/ir/ir.h>

#include <functional>

namespace jitney::torchscript {

// Whether nothing ever writes to a value, through any alias.
using IsReadOnly = std::function<bool(const torch::jit::Value*)>;

// True for numbers, text and other values that cannot be written to at all.
bool has_immutable_type(const torch::jit::Value* value);

// Whether a node only computes its results, and always the same ones.
bool is_pure(torch::jit::Node* node);

// Computes what follows from read-only constants, takes branches whose condition is then known,
// and removes what is left unused.
void fold_constants(torch::jit::Graph& graph, const IsReadOnly& is_read_only);

// Removes the nodes that have no effect and whose results are not used.
void remove_dead_nodes(torch::jit::Block& block);

}  // namespace jitney::torchscript
