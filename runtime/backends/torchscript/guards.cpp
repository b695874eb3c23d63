#include "runtime/backends/torchscript/guards.h"

#include <torch/library.h>

#include "runtime/backends/torchscript/passes/nodes.h"
#include "runtime/verify/trial.h"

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

int64_t checked_divisor(int64_t divisor) {
  TORCH_CHECK(divisor != 0, "an integer is divided by zero");
  return divisor;
}

TORCH_LIBRARY(jitney_runtime, m) {
  m.def(
      "checked_lstm_input(Tensor(a) input, Tensor[] state, Tensor[] weights, int layers, "
      "bool bidirectional, bool batch_first) -> Tensor(a)",
      checked_lstm_input);
  m.def("checked_divisor(int divisor) -> int", checked_divisor);
  m.def("count_loop_turn() -> ()", verify::Trial::count_loop_turn);
  m.def("is_trial() -> bool", verify::Trial::is_running);
}

Value* insert_before(Node* node, const char* op, at::ArrayRef<torch::jit::NamedValue> inputs) {
  const torch::jit::WithInsertPoint before(node);
  return node->owningGraph()->insert(c10::Symbol::fromQualString(op), inputs, {},
                                     node->sourceRange());
}

// nn.LSTM checks its input in Python, which a trace leaves out, and its CPU kernel then writes
// past the end of a state of the wrong size.
void guard_lstm(Node* node) {
  node->replaceInput(0, insert_before(node, "jitney_runtime::checked_lstm_input",
                                      {node->input(0), node->input(1), node->input(2),
                                       node->input(4), node->input(7), node->input(8)}));
}

// An integer division by zero would kill the process with SIGFPE.
bool may_divide_integers_by_zero(const Node* node) {
  const auto is_integer = [](const Value* x) {
    return x->type()->kind() == c10::TypeKind::IntType;
  };
  return is(node, {"remainder", "__round_to_zero_floordiv"}) &&
         std::ranges::all_of(node->inputs(), is_integer) &&
         number_of(node->input(1)).value_or(0) == 0;
}

void skip_in_trials(Node* node) {
  Value* is_trial = insert_before(node, "jitney_runtime::is_trial", {});
  Node* branch = node->owningGraph()->create(c10::prim::If, {is_trial}, 0)->insertBefore(node);
  branch->addBlock();
  node->moveBefore(branch->addBlock()->return_node());
}

}  // namespace

bool is_while_loop(const Node* node) {
  return node->kind() == c10::prim::Loop && number_of(node->input(0)) >= 0x1p62;
}

void add_guards(Node* node) {
  if (is(node, {"lstm"}) && node->schema().overload_name() == "input") {
    guard_lstm(node);
  } else if (may_divide_integers_by_zero(node)) {
    node->replaceInput(1, insert_before(node, "jitney_runtime::checked_divisor", {node->input(1)}));
  } else if (is_while_loop(node)) {
    const auto count = c10::Symbol::fromQualString("jitney_runtime::count_loop_turn");
    node->blocks()[0]->prependNode(node->owningGraph()->create(count, 0));
  } else if (node->kind() == c10::prim::Print || is(node, {"save"})) {
    skip_in_trials(node);
  }
}

}  // namespace jitney::torchscript
