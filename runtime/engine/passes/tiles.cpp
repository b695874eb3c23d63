// Images can be cut along the batch and along their first spatial axis, which is axis 2.
#include "runtime/engine/passes/tiles.h"

namespace jitney::engine {
namespace {

// The entry of a convolution's or a resampling's `axes` for axis 2.
size_t row_axis(const Node& node) { return 5 - node.rank(); }

// The positions that a convolution's rows read, from the first to the end, with the padding.
std::pair<int64_t, int64_t> padded_rows(const WindowAxis& axis, const Tile& tile) {
  const int64_t first = tile.start[2] * axis.stride - axis.padding;
  return {first, first + (tile.sizes[2] - 1) * axis.stride + axis.dilated_kernel()};
}

std::span<const kernels::Resample::Tap> taps_of_rows(const op::Resample::Axis& axis,
                                                     const Tile& tile) {
  return {axis.taps.data() + axis.windows[tile.start[2]].first_tap,
          axis.taps.data() + axis.windows[tile.start[2] + tile.sizes[2] - 1].end_tap};
}

bool can_cut_rows(const op::Convolution& convolution, const Node& node) {
  const WindowAxis& axis = convolution.axes[row_axis(node)];
  // Every window must hold a row of the input.
  return !convolution.transposed &&
         axis.padding + std::max<int64_t>(axis.extra_end_padding, 0) < axis.dilated_kernel();
}

bool can_cut(Node& node, int axis) {
  if (node.is<op::Elementwise, op::Permute>()) return true;
  if (const auto* convolution = node.as<op::Convolution>()) {
    return axis == 0 || (axis == 2 && can_cut_rows(*convolution, node));
  }
  if (node.is<op::Resample>()) return axis == 0 || axis == 2;
  if (const auto* concat = node.as<op::Concat>()) return axis != concat->axis;
  if (const auto* slice = node.as<op::Slice>()) return axis != slice->axis;
  if (node.inputs.empty()) return false;
  const Dims& input = node.inputs[0]->sizes;
  if (node.is<op::Reduce>()) return true;  // A reduced axis has nothing left to cut.
  if (node.is<op::Linear, op::Normalize>() && axis + 1 == node.rank()) return false;
  return node.is<op::Linear, op::Normalize, op::Reshape>() && axis < input.size() &&
         input.first(axis + 1) == node.sizes.first(axis + 1);
}

}  // namespace

void Tile::include(const Tile& other) {
  for (int axis = 0; axis < sizes.size(); ++axis) {
    const int64_t end = std::max(start[axis] + sizes[axis], other.start[axis] + other.sizes[axis]);
    start[axis] = std::min(start[axis], other.start[axis]);
    sizes[axis] = end - start[axis];
  }
}

Tile computable_tile(Node& node, Tile tile) {
  for (int axis = 0; axis < node.rank(); ++axis) {
    if (!can_cut(node, axis)) tile = tile.with(axis, 0, node.sizes[axis]);
  }
  return tile;
}

Tile input_tile(Node& node, const Tile& tile, size_t input) {
  const Dims& sizes = node.inputs[input]->sizes;
  const bool is_residual = input == 1 && node.is<op::Linear, op::Convolution>();
  if (is_residual) return tile;
  Tile part = Tile::whole(sizes);
  for (int axis = 0; axis < node.rank(); ++axis) {
    if (tile.sizes[axis] == node.sizes[axis]) continue;
    int64_t from = axis;
    int64_t first = tile.start[axis];
    int64_t end = first + tile.sizes[axis];
    if (const auto* permute = node.as<op::Permute>()) {
      from = permute->order[axis];
    } else if (node.is<op::Elementwise>()) {
      from += sizes.size() - node.rank();
      if (from < 0 || sizes[from] == 1) continue;
    } else if (const auto* convolution = node.as<op::Convolution>(); convolution && axis == 2) {
      std::tie(first, end) = padded_rows(convolution->axes[row_axis(node)], tile);
    } else if (const auto* resample = node.as<op::Resample>(); resample && axis == 2) {
      const auto [least, most] = std::ranges::minmax(
          taps_of_rows(resample->axes[row_axis(node)], tile), {}, &kernels::Resample::Tap::index);
      first = least.index, end = most.index + 1;
    }
    first = std::max<int64_t>(first, 0);
    part = part.with(from, first, std::min(end, sizes[from]) - first);
  }
  return part;
}

Node* add_tile(Graph& graph, Node& node, const Tile& tile, std::vector<Node*> inputs) {
  Node* part = graph.add(node.op, std::move(inputs), tile.sizes, node.dtype);
  part->source = node.source;
  if (!node.is<op::Convolution, op::Resample>() || tile.sizes[2] == node.sizes[2]) return part;
  const Tile input = input_tile(node, tile, 0);
  if (auto* convolution = part->as<op::Convolution>()) {
    WindowAxis& axis = convolution->axes[row_axis(node)];
    const auto [first, end] = padded_rows(axis, tile);
    axis.size = input.sizes[2];
    axis.padding = input.start[2] - first;
    axis.extra_end_padding = end - first - axis.size - 2 * axis.padding;
    return part;
  }
  const op::Resample::Axis& whole = node.as<op::Resample>()->axes[row_axis(node)];
  op::Resample::Axis& axis = part->as<op::Resample>()->axes[row_axis(node)] = {{}, {}};
  const int64_t skipped = whole.windows[tile.start[2]].first_tap;
  for (const auto& window : std::span(whole.windows).subspan(tile.start[2], tile.sizes[2])) {
    axis.windows.push_back({window.first_tap - skipped, window.end_tap - skipped, window.divisor});
  }
  for (const auto& tap : taps_of_rows(whole, tile)) {
    axis.taps.push_back({tap.index - input.start[2], tap.weight});
  }
  return part;
}

}  // namespace jitney::engine
