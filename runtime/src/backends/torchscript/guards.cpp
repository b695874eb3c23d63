#include "backends/torchscript/guards.h"

#include <torch/library.h>

namespace jitney::torchscript {
namespace {

at::Tensor checked_lstm_input(const at::Tensor& input, at::TensorList state, at::TensorList weights,
                              int64_t layers, bool bidirectional, bool batch_first) {
  TORCH_CHECK(state.size() == 2 && weights.size() >= 2, "the LSTM is malformed");
  TORCH_CHECK(input.dim() == 3 && input.size(2) == weights[0].size(1),
              "the LSTM's input has shape ", input.sizes(), ", expected 3 dimensions and ",
              weights[0].size(1), " features");
  const int64_t widths[] = {weights[1].size(1), weights[1].size(0) / 4};
  for (size_t i = 0; i < 2; ++i) {
    const int64_t expected[] = {layers * (bidirectional ? 2 : 1), input.size(batch_first ? 0 : 1),
                                widths[i]};
    TORCH_CHECK(state[i].sizes() == at::IntArrayRef(expected), "the LSTM's state has shape ",
                state[i].sizes(), ", expected ", at::IntArrayRef(expected));
  }
  return input;
}

TORCH_LIBRARY(jitney_runtime, m) {
  m.def(
      "checked_lstm_input(Tensor(a) input, Tensor[] state, Tensor[] weights, int layers, "
      "bool bidirectional, bool batch_first) -> Tensor(a)",
      checked_lstm_input);
}

}  // namespace

void guard_unchecked_operator(torch::jit::Node* node) {
  static const auto kCheck = c10::Symbol::fromQualString("jitney_runtime::checked_lstm_input");
  if (node->kind() != c10::aten::lstm || node->schema().overload_name() != "input") return;
  const torch::jit::WithInsertPoint before(node);
  torch::jit::Value* checked =
      node->owningGraph()->insert(kCheck,
                                  {node->input(0), node->input(1), node->input(2), node->input(4),
                                   node->input(7), node->input(8)},
                                  {}, node->sourceRange());
  node->replaceInput(0, checked);
}

}  // namespace jitney::torchscript
