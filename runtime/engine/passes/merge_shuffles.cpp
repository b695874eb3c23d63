// Follows a tensor's factors, the longest pieces of its axes that no reshape cuts, through a chain
// of reshapes and permutations. The chain is then one split, one permutation and one merge.
#include <ranges>

#include "runtime/engine/passes/passes.h"

namespace jitney::engine {
namespace {

struct Factor {
  int64_t size;
  int64_t stride;  // In the source, if that were contiguous.
};
using Factors = std::vector<Factor>;

// Groups the factors by the axes of `sizes`, and cuts them where they must be. Nothing if an axis
// ends at a point that does not divide a factor.
std::optional<std::vector<Factors>> by_axis(Factors factors, const Dims& sizes) {
  std::vector<Factors> axes;
  auto next = factors.begin();
  for (int64_t size : sizes) {
    for (axes.emplace_back(); size > 1;) {
      const int64_t piece = std::min(size, next->size);
      if (std::max(size, next->size) % piece != 0) return std::nullopt;
      size /= piece;
      next->size /= piece;
      axes.back().push_back({piece, next->stride * next->size});
      if (next->size == 1) ++next;
    }
  }
  return axes;
}

// The factors of the chain's result, in order. The chain runs from its end to its start.
std::optional<Factors> follow_factors(const Node& source, const std::vector<Node*>& chain) {
  Factors factors;
  const Dims strides = contiguous_strides(source.sizes);
  for (int axis = 0; axis < source.rank(); ++axis) {
    if (source.sizes[axis] > 1) factors.push_back({source.sizes[axis], strides[axis]});
  }
  for (Node* node : std::views::reverse(chain)) {
    if (!node->is<op::Permute>()) continue;
    const auto axes = by_axis(std::exchange(factors, {}), node->inputs[0]->sizes);
    if (!axes) return std::nullopt;
    for (const int64_t axis : node->as<op::Permute>()->order) {
      factors.insert(factors.end(), (*axes)[axis].begin(), (*axes)[axis].end());
    }
  }
  return factors;
}

}  // namespace

void merge_shuffles(Graph& graph, Node& node) {
  constexpr size_t kLongestChain = 12;
  if (!node.is<op::Reshape>()) return;
  std::vector<Node*> chain;
  Node* source = node.inputs[0];
  for (;
       source->is<op::Reshape, op::Permute>() && source->uses == 1 && chain.size() < kLongestChain;
       source = source->inputs[0]) {
    chain.push_back(source);
  }
  if (chain.size() < 2) return;
  const std::optional<Factors> factors = follow_factors(*source, chain);
  if (!factors || factors->size() > Dims::kMaxRank) return;
  Dims by_stride = Dims::axes(static_cast<int>(factors->size()));
  std::ranges::sort(by_stride, std::greater(), [&](int64_t i) { return (*factors)[i].stride; });
  Dims split;
  for (const int64_t i : by_stride) split.push_back((*factors)[i].size);
  node.inputs = {graph.permute(graph.reshape(source, split), inverse_order(by_stride))};
  for (Node* added = node.inputs[0]; added != source; added = added->inputs[0]) added->uses = 1;
}

}  // namespace jitney::engine
