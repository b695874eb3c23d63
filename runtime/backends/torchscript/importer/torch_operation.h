// Runs one node of a graph with torch.
#pragma once

#include <torch/csrc/jit/ir/ir.h>
#include <torch/csrc/jit/runtime/interpreter.h>

#include <mutex>

namespace jitney::torchscript {

// Any thread may call.
class TorchOperation {
 public:
  explicit TorchOperation(torch::jit::Node* node) : node_(node) {}

  // Replaces the node's inputs, which are all of the stack, by its outputs. The node has no blocks.
  void run(torch::jit::Stack& stack) const;

  [[nodiscard]] const torch::jit::Node& node() const { return *node_; }
  // "model.py:12", if the file says.
  [[nodiscard]] std::string source_line() const;

 private:
  [[nodiscard]] torch::jit::Operation prepare() const;

  torch::jit::Node* node_;
  mutable std::once_flag prepared_;
  mutable std::optional<torch::jit::Operation> operation_;
};

}  // namespace jitney::torchscript
