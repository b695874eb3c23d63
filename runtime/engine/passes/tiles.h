// Computes a part of a node's result from parts of its inputs.
#pragma once

#include "runtime/engine/graph/graph.h"

namespace jitney::engine {

// A box of a tensor's elements.
struct Tile {
  Dims start, sizes;

  static Tile whole(const Dims& sizes) { return {Dims::filled(sizes.size(), 0), sizes}; }
  // The same, but for this range of one axis.
  [[nodiscard]] Tile with(int64_t axis, int64_t first, int64_t count) const {
    return {start.with(axis, first), sizes.with(axis, count)};
  }
  // Grows to the smallest tile that also holds `other`.
  void include(const Tile& other);
};

// The tile, widened to the whole of each axis along which the node's operation cannot be cut.
Tile computable_tile(Node& node, Tile tile);

// The part of an input that the tile depends on.
Tile input_tile(Node& node, const Tile& tile, size_t input);

// Adds a node that computes the tile from `inputs`, which hold the tiles that input_tile() gives.
Node* add_tile(Graph& graph, Node& node, const Tile& tile, std::vector<Node*> inputs);

}  // namespace jitney::engine
