// A chain is a last node and some nodes before it that nothing outside the chain uses. It is
// computed for one tile of the last node at a time: a few samples, or a band of one sample's rows.
// The rows that neighbouring bands share are computed twice, so a cost model decides where chains
// start and end. Its unit is the time of one multiply-add.
#include "runtime/engine/passes/passes.h"
#include "runtime/engine/passes/tiles.h"

namespace jitney::engine {
namespace {

constexpr size_t kLongestChain = 16;
constexpr double kCacheMissCost = 4;  // For each float that is read or written.
constexpr double kStepCost = 40'000;

bool is_view(const Node& node) { return node.is<op::Reshape, op::Permute, op::Slice>(); }

double elements(const Dims& sizes) { return static_cast<double>(sizes.product()); }

// How much longer a node takes in `count` tiles like this one.
double tiling_cost(Node& node, const Tile& tile, double count) {
  if (is_view(node)) return 0;
  Dims computed = tile.sizes;
  double per_element = 8;
  double per_tile = kStepCost;
  if (const auto* linear = node.as<op::Linear>()) {
    per_element += static_cast<double>(node.inputs[0]->sizes[-1]);
    per_tile += kCacheMissCost * elements(linear->weight->sizes);
  } else if (const auto* convolution = node.as<op::Convolution>()) {
    const Dims& weight = convolution->weight->sizes;
    // Winograd's kernel transforms the weights on each call, and computes four rows at a time.
    const bool is_winograd = convolution->groups == 1 && weight.size() > 3 && weight[1] >= 16 &&
                             weight.last(2) == Dims{3, 3} && convolution->axes[2].stride == 1;
    if (is_winograd && node.rank() == 4 && computed[2] < node.sizes[2])
      computed[2] = round_up(computed[2], 4);
    per_element += elements(weight) / static_cast<double>(node.sizes[1]) / (is_winograd ? 2 : 1);
    per_tile += (is_winograd ? 4 : 1) * kCacheMissCost * elements(weight);
  }
  return per_element * std::max(count * elements(computed) - elements(node.sizes), 0.0) +
         per_tile * (count - 1);
}

// The tiles that a chain's nodes must compute for one tile of the last.
class Demands {
 public:
  struct Demand {
    Node* node;
    Tile tile;
    int uses = 0;  // By the nodes that have been added.
  };

  Demands(Node& last, const Tile& tile) : demands_{{&last, tile, last.uses}} {}

  [[nodiscard]] Demand* find(const Node& node) {
    const auto found = std::ranges::find(demands_, &node, &Demand::node);
    return found == demands_.end() ? nullptr : &*found;
  }

  // Adds a node after all its users, and returns how many floats it reads.
  int64_t add(Node& node) {
    Demand* own = find(node);
    const Tile tile = own->tile = computable_tile(node, own->tile);
    int64_t floats = 0;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const Tile part = input_tile(node, tile, i);
      Demand* demand = find(*node.inputs[i]);
      if (demand == nullptr) demand = &demands_.emplace_back(Demand{node.inputs[i], part});
      demand->tile.include(part);
      ++demand->uses;
      floats += part.sizes.product();
    }
    return floats;
  }

 private:
  std::vector<Demand> demands_;
};

struct Chain {
  std::vector<Node*> nodes;  // From the last to the first.
  Dims tile;                 // The sizes of the last node's tiles.
  size_t first = 0;          // The first node's position in the graph.
  double gain = 0;           // Together with the best chains before it.
};

// Smaller and smaller tiles of a node: groups of samples, and then bands of rows.
std::vector<Dims> candidate_tiles(const Dims& sizes, int64_t cache_floats) {
  std::vector<Dims> tiles;
  const auto cut = [&](const Dims& whole, int axis, int64_t fewest) {
    for (int64_t length = whole[axis]; length > fewest;) {
      length = ceil_div(whole[axis], ceil_div(whole[axis], length * 3 / 4));
      if (axis == 2 && length > 8) length -= length % 4;
      const int64_t floats = whole.with(axis, length).product();
      if (floats < cache_floats / 64) return;
      if (floats <= cache_floats) tiles.push_back(whole.with(axis, length));
    }
  };
  if (sizes.size() >= 2) cut(sizes, 0, 1);
  for (int axis = 1; axis <= 2 && sizes.size() >= 3; ++axis) cut(sizes.with(0, 1), axis, 2);
  return tiles;
}

// The best chain that ends at each position of the graph, by dynamic programming.
class ChainSearch {
 public:
  ChainSearch(const Graph& graph, int64_t cache_floats) : cache_floats_(cache_floats) {
    for (Node* node : graph.nodes()) {
      if (!node->inputs.empty()) nodes_.push_back(node);
    }
    best_.resize(nodes_.size());
    size_t reach = 0;  // Chains that end before this position can hold a large tensor.
    for (size_t last = 0; last < nodes_.size(); ++last) {
      best_[last].gain = gain_before(last);
      Node& node = *nodes_[last];
      if (last < reach && !is_view(node) && !node.is<op::Reduce>()) {
        for (const Dims& tile : candidate_tiles(node.sizes, cache_floats)) try_tile(last, tile);
      }
      if (is_large(node)) reach = last + kLongestChain;
    }
  }

  // The chains that gain most together, from the last to the first.
  [[nodiscard]] std::vector<Chain> chosen() const {
    std::vector<Chain> chains;
    for (size_t end = nodes_.size(); end > 0;) {
      const Chain& chain = best_[--end];
      if (!chain.nodes.empty()) end = chains.emplace_back(chain).first;
    }
    return chains;
  }

 private:
  [[nodiscard]] bool is_large(const Node& node) const {
    return !is_view(node) && node.sizes.product() > cache_floats_;
  }
  [[nodiscard]] double gain_before(size_t position) const {
    return position == 0 ? 0 : best_[position - 1].gain;
  }

  void try_tile(size_t last, const Dims& sizes) {
    const Dims& whole = nodes_[last]->sizes;
    Tile middle = Tile::whole(sizes);
    for (int axis = 0; axis < sizes.size(); ++axis)
      middle.start[axis] = (whole[axis] - sizes[axis]) / 2;
    const double count = elements(whole) / elements(sizes);
    Demands demands(*nodes_[last], middle);
    Chain chain{{}, sizes};
    bool has_layer = false;  // Without one, nothing tells which axis is outermost in memory.
    for (size_t back = 0; back <= last && back < kLongestChain; ++back) {
      Node& node = *nodes_[last - back];
      const Demands::Demand* demand = demands.find(node);
      if (demand == nullptr || demand->uses < node.uses) continue;
      const Tile tile = computable_tile(node, demand->tile);
      if (back == 0 && tile.sizes != sizes) return;
      if (tile.sizes == node.sizes) continue;
      if (demands.add(node) + tile.sizes.product() > cache_floats_ && !is_view(node)) return;
      chain.nodes.push_back(&node);
      chain.first = last - back;
      chain.gain -= tiling_cost(node, tile, count);
      if (back > 0 && is_large(node))
        chain.gain += kCacheMissCost * (1 + node.uses) * elements(node.sizes);
      has_layer = has_layer || node.is<op::Convolution, op::Linear, op::Resample>();
      const double total = chain.gain + gain_before(chain.first);
      if (has_layer && total > best_[last].gain) (best_[last] = chain).gain = total;
    }
  }

  int64_t cache_floats_;
  std::vector<Node*> nodes_;  // Without the sources.
  std::vector<Chain> best_;   // A chain has no nodes if it is best that none ends there.
};

Node* add_chain(Graph& graph, const Chain& chain, const Tile& tile) {
  Demands demands(*chain.nodes.front(), tile);
  for (Node* node : chain.nodes) demands.add(*node);
  std::vector<Node*> parts(chain.nodes.size());
  for (size_t at = parts.size(); at-- > 0;) {
    Node& node = *chain.nodes[at];
    const Tile own = demands.find(node)->tile;
    std::vector<Node*> inputs = node.inputs;
    for (size_t i = 0; i < inputs.size(); ++i) {
      Tile held = Tile::whole(inputs[i]->sizes);
      if (const auto found = std::ranges::find(chain.nodes, inputs[i]);
          found != chain.nodes.end()) {
        held = demands.find(*inputs[i])->tile;
        inputs[i] = parts[found - chain.nodes.begin()];
      }
      const Tile needed = input_tile(node, own, i);
      for (int axis = 0; axis < needed.sizes.size(); ++axis) {
        inputs[i] =
            graph.slice(inputs[i], axis, needed.start[axis] - held.start[axis], needed.sizes[axis]);
      }
    }
    parts[at] = add_tile(graph, node, own, std::move(inputs));
  }
  return parts.front();
}

// Computes `tile` of the chain's last node, cutting it along the axes from `axis` on.
Node* add_tiles(Graph& graph, const Chain& chain, const Tile& tile, int axis) {
  if (axis == tile.sizes.size()) return add_chain(graph, chain, tile);
  std::vector<Node*> parts;
  for (int64_t start = 0; start < tile.sizes[axis]; start += chain.tile[axis]) {
    const int64_t length = std::min(chain.tile[axis], tile.sizes[axis] - start);
    parts.push_back(add_tiles(graph, chain, tile.with(axis, start, length), axis + 1));
  }
  return parts.size() == 1 ? parts[0] : graph.concat(std::move(parts), axis);
}

}  // namespace

void tile_chains(Graph& graph, int64_t cache_floats) {
  std::vector<Chain> chains = ChainSearch(graph, cache_floats).chosen();
  if (chains.empty()) return;
  graph.rewrite([&](Node& node) {
    if (chains.empty() || chains.back().nodes.front() != &node) return;
    const Node* whole = add_tiles(graph, chains.back(), Tile::whole(node.sizes), 0);
    node.op = whole->op;
    node.inputs = whole->inputs;
    chains.pop_back();
  });
}

}  // namespace jitney::engine
