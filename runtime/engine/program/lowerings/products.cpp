// Linear layers and matrix products.
#include "runtime/engine/program/lowering.h"

namespace jitney::engine {
namespace {

void require_moderate_sum(int64_t length) {
  require(length <= kernels::kMaxSumLength, "its sums are too long");
}

Node* packed_product(Arguments& a, Node* x, const Value& matrix, bool outputs_first) {
  const ConstantPtr& weight = a.weight(matrix, 2);
  require(x->rank() >= 1 && x->sizes[-1] == weight->sizes[outputs_first ? 1 : 0]);
  require_moderate_sum(x->sizes[-1]);
  return a.graph.add(op::Linear{weight, outputs_first, {}}, {x},
                     x->sizes.with(-1, weight->sizes[outputs_first ? 0 : 1]));
}

Node* batched_product(Graph& graph, Node* left, Node* right) {
  require(left->rank() >= 2 && right->rank() >= 2, "an operand is a vector");
  require(left->sizes[-1] == right->sizes[-2]);
  require_moderate_sum(left->sizes[-1]);
  const Dims batch =
      broadcast_sizes(left->sizes.first(left->rank() - 2), right->sizes.first(right->rank() - 2));
  return graph.add(op::Matmul{},
                   {graph.expand(left, batch + left->sizes.last(2)),
                    graph.expand(right, batch + right->sizes.last(2))},
                   batch + Dims{left->sizes[-2], right->sizes[-1]});
}

Node* product(Arguments& a, size_t left, size_t right) {
  if (std::holds_alternative<ConstantPtr>(a[right]) && a.sizes_of(a[right]).size() == 2) {
    return packed_product(a, a.floats(left), a[right], false);
  }
  return batched_product(a.graph, a.floats(left), a.floats(right));
}

// For the operators that take one rank and do not broadcast.
Node* strict_product(Arguments& a, size_t left, int rank) {
  const Dims& first = a.sizes_of(a[left]);
  const Dims& second = a.sizes_of(a[left + 1]);
  require(first.size() == rank && second.size() == rank &&
          first.first(rank - 2) == second.first(rank - 2));
  return product(a, left, left + 1);
}

Node* add_bias(Graph& graph, Node* x, Node* bias) {
  require(broadcast_sizes(x->sizes, bias->sizes) == x->sizes);
  return graph.apply(kernels::Operation::add, {x, bias});
}

// beta * self + alpha * product
template <int Rank>
Value add_product(Arguments& a) {
  require(a.number(3) == 1 && a.number(4) != 0);
  Node* y = strict_product(a, 1, Rank);
  if (a.number(4) != 1) {
    Node* alpha = a.graph.scalar(static_cast<float>(a.number(4)));
    y = a.graph.apply(kernels::Operation::multiply, {y, alpha});
  }
  return add_bias(a.graph, y, a.floats(0));
}

}  // namespace

Node* lower_linear(Arguments& a, Node* x, const Value& weight, const Value& bias) {
  require(a.sizes_of(weight).size() == 2);
  Node* y = std::holds_alternative<ConstantPtr>(weight)
                ? packed_product(a, x, weight, true)
                : batched_product(a.graph, x, a.graph.transpose(a.floats(weight), 0, 1));
  if (std::holds_alternative<std::monostate>(bias)) return y;
  require(a.sizes_of(bias).size() == 1);
  return add_bias(a.graph, y, a.floats(bias));
}

std::span<const Lowering> product_lowerings() {
  using enum Lowering::Result;
  static const Lowering table[] = {
      {"linear", contiguous,
       [](Arguments& a) -> Value { return lower_linear(a, a.floats(0), a[1], a[2]); }},
      {"matmul", like_inputs, [](Arguments& a) -> Value { return product(a, 0, 1); }},
      {"mm", contiguous, [](Arguments& a) -> Value { return strict_product(a, 0, 2); }},
      {"bmm", contiguous, [](Arguments& a) -> Value { return strict_product(a, 0, 3); }},
      {"addmm", contiguous, add_product<2>},
      {"baddbmm", contiguous, add_product<3>},
  };
  return table;
}

}  // namespace jitney::engine
