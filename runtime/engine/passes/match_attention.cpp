#include <cmath>

#include "runtime/engine/passes/passes.h"

namespace jitney::engine {
namespace {

using kernels::Operation;

// Adding a value this low to a score gives the value itself, so filling with it is adding it.
constexpr float kAbsorbing = -1e30F;

struct AttentionMatch {
  Node* scores = nullptr;  // The product of the queries and the transposed keys.
  float scale = 1;
  Node* masking = nullptr;  // An add or a select, whose other operands are the mask.
};

// Whether `node` leads back to a matmul through operations that may scale or mask scores.
bool leads_to_scores(Node* node, const Dims& sizes, AttentionMatch& match) {
  if (node->uses != 1 || node->sizes != sizes) return false;
  if (node->is<op::Matmul>()) return match.scores = node, true;
  if (!node->is<op::Elementwise>() || node->inputs.size() < 2) return false;
  const auto* constant = node->inputs[1]->as<op::Scalar>();
  const bool divides = as_single(*node, Operation::divide) != nullptr;
  if (constant != nullptr && (divides || as_single(*node, Operation::multiply) != nullptr)) {
    // Only a scale that comes before every mask.
    if (!leads_to_scores(node->inputs[0], sizes, match) || match.masking != nullptr) return false;
    match.scale = divides ? match.scale / constant->value : match.scale * constant->value;
    return std::isnormal(match.scale);
  }
  const bool adds = as_single(*node, Operation::add) != nullptr;
  const bool fills = as_single(*node, Operation::select) != nullptr && constant != nullptr &&
                     constant->value <= kAbsorbing;
  if (!adds && !fills) return false;
  // Only one mask, since the sum of two could round or overflow otherwise.
  if (!leads_to_scores(node->inputs[adds ? 0 : 2], sizes, match) || match.masking != nullptr) {
    return false;
  }
  match.masking = node;
  return true;
}

std::optional<AttentionMatch> find_attention(Node& node) {
  if (!node.is<op::Matmul>() || node.rank() > 4) return std::nullopt;
  Node* weights = node.inputs[0];
  const auto* softmax = weights->as<op::Normalize>();
  AttentionMatch match;
  if (softmax == nullptr || softmax->mode != kernels::NormalizeRows::Mode::softmax ||
      weights->uses != 1 || !leads_to_scores(weights->inputs[0], weights->sizes, match)) {
    return std::nullopt;
  }
  return match;
}

}  // namespace

void match_attention(Graph& graph, Node& node) {
  const std::optional<AttentionMatch> match = find_attention(node);
  if (!match) return;
  const auto with_rank_4 = [](const Dims& sizes) {
    return Dims::filled(4 - sizes.size(), 1) + sizes;
  };
  std::vector<Node*> inputs{match->scores->inputs[0],
                            graph.transpose(match->scores->inputs[1], -2, -1), node.inputs[1]};
  if (Node* masking = match->masking) {
    Node* mask = masking->inputs[1];
    if (masking->inputs.size() == 3) {
      mask = graph.apply(Operation::select, {masking->inputs[0], mask, graph.scalar(0)});
    }
    inputs.push_back(mask);
  }
  for (Node*& input : inputs) input = graph.reshape(input, with_rank_4(input->sizes));
  node.inputs = {graph.add(op::Attention{match->scale, false, false}, std::move(inputs),
                           with_rank_4(node.sizes))};
  node.op = op::Reshape{};
}

}  // namespace jitney::engine
