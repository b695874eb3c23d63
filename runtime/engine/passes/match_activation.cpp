// Each activation is described by the monomials around one sigmoid, erf or tanh, so that the order
// in which a model multiplies the factors does not matter.
#include <cmath>

#include "runtime/engine/passes/passes.h"

namespace jitney::engine {
namespace {

using kernels::Operation;

// A product, as its constant and its other factors.
struct Monomial {
  double coefficient = 1;
  std::vector<Node*> factors;

  // `variable` is never opened up, nor is a product that something else uses.
  Monomial(Node* node, const Node* variable) { collect(node, variable, 0); }

  // Whether it is `expected` times `variable` to this power.
  [[nodiscard]] bool is(double expected, const Node* variable, size_t power) const {
    return std::abs(coefficient / expected - 1) < 1e-6 && factors.size() == power &&
           std::ranges::all_of(factors, [&](const Node* factor) { return factor == variable; });
  }

 private:
  void collect(Node* node, const Node* variable, int depth) {
    const bool opens = node != variable && (depth == 0 || node->uses == 1) && depth < 4;
    if (const auto* scalar = node->as<op::Scalar>()) {
      coefficient *= scalar->value;
    } else if (opens && as_single(*node, Operation::multiply) != nullptr) {
      for (Node* input : node->inputs) collect(input, variable, depth + 1);
    } else if (opens && as_single(*node, Operation::divide) != nullptr &&
               node->inputs[1]->is<op::Scalar>()) {
      coefficient /= node->inputs[1]->as<op::Scalar>()->value;
      collect(node->inputs[0], variable, depth + 1);
    } else {
      factors.push_back(node);
    }
  }
};

Node* argument_of(Node* node, Activation kind) {
  const auto* instruction = as_single(*node, Operation::activation);
  return instruction != nullptr && instruction->function.kind == kind ? node->inputs[0] : nullptr;
}

// y, if the node is 1 + kind(y).
Node* argument_of_one_plus(Node* node, Activation kind) {
  if (as_single(*node, Operation::add) == nullptr) return nullptr;
  for (const int i : {0, 1}) {
    const auto* one = node->inputs[i]->as<op::Scalar>();
    if (one != nullptr && one->value == 1) return argument_of(node->inputs[1 - i], kind);
  }
  return nullptr;
}

// The activation that `coefficient * x * gate` is, or none.
Activation gated_activation(double coefficient, Node* x, Node* gate) {
  if (coefficient == 1 && argument_of(gate, Activation::sigmoid) == x) return Activation::silu;
  if (coefficient != 0.5) return Activation::none;
  if (Node* inner = argument_of_one_plus(gate, Activation::erf)) {
    return Monomial(inner, x).is(M_SQRT1_2, x, 1) ? Activation::gelu : Activation::none;
  }
  Node* inner = argument_of_one_plus(gate, Activation::tanh);
  if (inner == nullptr) return Activation::none;
  const Monomial scaled(inner, x);
  if (scaled.factors.size() != 1) return Activation::none;
  Node* sum = scaled.factors[0];
  const bool matches = scaled.is(std::sqrt(M_2_PI), sum, 1) &&
                       as_single(*sum, Operation::add) != nullptr && sum->inputs[0] == x &&
                       Monomial(sum->inputs[1], x).is(0.044715, x, 3);
  return matches ? Activation::gelu_tanh : Activation::none;
}

}  // namespace

void match_activation(Graph& /*graph*/, Node& node) {
  if (as_single(node, Operation::multiply) == nullptr) return;
  const Monomial product(&node, nullptr);
  if (product.factors.size() != 2) return;
  for (const int i : {0, 1}) {
    Node* x = product.factors[i];
    const Activation kind = gated_activation(product.coefficient, x, product.factors[1 - i]);
    if (kind == Activation::none) continue;
    node.op = op::Elementwise{{{Operation::activation, {}, {kind}}}};
    node.inputs = {x};
    return;
  }
}

}  // namespace jitney::engine
