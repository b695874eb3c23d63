// Finds an LLTM cell that was written in plain PyTorch:
//   i, o, g = linear(cat([h, x], 1), W, b).chunk(3, 1)
//   c = c + elu(g) * sigmoid(i)
//   h = tanh(c) * sigmoid(o)
#include <ATen/ops/cat.h>
#include <ATen/ops/elu.h>
#include <ATen/ops/linear.h>
#include <torch/library.h>

#include "jitney/ops.h"
#include "runtime/backends/torchscript/folding.h"
#include "runtime/backends/torchscript/passes/nodes.h"
#include "runtime/backends/torchscript/passes/passes.h"

namespace jitney::torchscript {
namespace {

using at::Tensor;

// The plain form broadcasts and promotes, which the fused operator refuses to do.
std::tuple<Tensor, Tensor> lltm_cell(const Tensor& x, const Tensor& weight, const Tensor& bias,
                                     const Tensor& h, const Tensor& c, int64_t join,
                                     int64_t split) {
  const auto usual = [&](const Tensor& t) {
    return t.dim() == 2 && t.options().type_equal(weight.options()) && t.size(0) == x.size(0);
  };
  if (usual(x) && usual(h) && usual(c) && c.is_contiguous() && h.size(1) == c.size(1) &&
      weight.size(0) == 3 * h.size(1) && weight.size(1) == h.size(1) + x.size(1)) {
    return lltm(x, weight, bias, h, c);
  }
  const auto gates = at::linear(at::cat({h, x}, join), weight, bias).chunk(3, split);
  const Tensor next = c.add(at::elu(gates.at(2)).mul(gates.at(0).sigmoid()));
  return {next.tanh().mul(gates.at(1).sigmoid()), next};
}

TORCH_LIBRARY_FRAGMENT(jitney_runtime, m) {
  m.def(
      "lltm_cell(Tensor x, Tensor weight, Tensor bias, Tensor h, Tensor c, int join, int split) "
      "-> (Tensor, Tensor)",
      lltm_cell);
}

bool is_last_axis(const Value* value) { return number_of(value) == 1 || number_of(value) == -1; }

// The result of the only use of `value`, if that is this operator with any numbers at 1.
Value* through(Value* value, std::string_view name) {
  Node* node = value == nullptr ? nullptr : only_user(value);
  if (node == nullptr || !is(node, {name})) return nullptr;
  const auto numbers = node->inputs().slice(name == "add" || name == "mul" ? 2 : 1);
  const bool plain = std::ranges::all_of(numbers, [](Value* v) { return number_of(v) == 1; });
  return plain ? node->output() : nullptr;
}

// Each part of a list of three, if nothing else is done with the list.
std::array<Value*, 3> parts_of(Value* list) {
  std::array<Value*, 3> parts{};
  if (Node* node = only_user(list);
      node != nullptr && node->kind() == c10::prim::ListUnpack && node->outputs().size() == 3) {
    std::ranges::copy(node->outputs(), parts.begin());
    return parts;
  }
  for (const torch::jit::Use& use : list->uses()) {
    const auto index = is(use.user, {"__getitem__"}) ? number_of(use.user->input(1)) : std::nullopt;
    if (list->uses().size() != 3 || !index || *index < 0 || *index > 2) return {};
    parts.at(static_cast<size_t>(*index)) = use.user->output();
  }
  return parts;
}

bool fuse(Node* chunk) {
  Node* product = chunk->input(0)->node();
  const auto layer = LinearLayer::of(product);
  if (!layer || !layer->bias.defined() || only_user(product->output()) != chunk ||
      !c10::isFloatingType(layer->weight.scalar_type()) || layer->weight.element_size() < 4 ||
      layer->weight.size(1) > kLongestPlainSum) {
    return false;
  }
  Node* cat = layer->input->node();
  if (!is(cat, {"cat", "concat"}) || cat->inputs().size() != 2 || !is_last_axis(cat->input(1))) {
    return false;
  }
  Node* pair = cat->input(0)->node();
  if (pair->kind() != c10::prim::ListConstruct || pair->inputs().size() != 2 ||
      only_user(pair->output()) != cat) {
    return false;
  }

  const auto [i, o, g] = parts_of(chunk->output());
  Value* step = through(through(i, "sigmoid"), "mul");
  Value* next_c = through(step, "add");
  Value* gate = through(o, "sigmoid");
  Value* next_h = through(gate, "mul");
  if (next_c == nullptr || next_h == nullptr || step != through(through(g, "elu"), "mul")) {
    return false;
  }
  Node* sum = next_c->node();
  Value* c = sum->input(sum->input(0) == step ? 1 : 0);
  Node* tanh = next_h->node()->input(next_h->node()->input(0) == gate ? 1 : 0)->node();
  if (!is_tensor(c) || !is(tanh, {"tanh"}) || tanh->input(0) != next_c ||
      !follows_quietly(cat, sum) || !follows_quietly(sum, next_h->node())) {
    return false;
  }

  const torch::jit::WithInsertPoint before(sum);
  Graph& graph = *sum->owningGraph();
  Node* cell = graph.insertNode(graph.create(
      c10::Symbol::fromQualString("jitney_runtime::lltm_cell"),
      {pair->input(1), graph.insertConstant(layer->weight.contiguous()),
       graph.insertConstant(layer->bias), pair->input(0), c, cat->input(1), chunk->input(2)},
      2));
  cell->setSourceRange(product->sourceRange());
  next_h->replaceAllUsesWith(cell->output(0));
  next_c->replaceAllUsesWith(cell->output(1));
  return true;
}

}  // namespace

int fuse_lltm_cells(Graph& graph) {
  const auto count = std::ranges::count_if(nodes_of(graph, /*subgraphs=*/false), [](Node* node) {
    return is(node, {"chunk"}) && number_of(node->input(1)) == 3 && is_last_axis(node->input(2)) &&
           fuse(node);
  });
  remove_dead_nodes(*graph.block());
  return static_cast<int>(count);
}

}  // namespace jitney::torchscript
