// jitney's quantized layers. Their first ten arguments are the same.
#include "runtime/engine/program/lowering.h"

namespace jitney::engine {
namespace {

// The result's sizes. The operator checks the packed tensors, which come from a file, on an empty
// batch.
Dims checked_sizes(Arguments& a, const Dims& input) {
  require(std::ranges::none_of(a.values().subspan(1), holds_unknown),
          "its weights are not constant");
  std::vector<Value> trial(a.values().begin(), a.values().end());
  trial[0] = a.graph.add(op::Input{-1, {}}, {}, input.with(0, 0));
  return a.sizes_of(a.evaluate(trial).at(0)).with(0, input[0]);
}

// Adds the tensors that the layer points into to `owners`.
quantized::Layer packed_layer(const Arguments& a, int64_t groups,
                              std::vector<ConstantPtr>& owners) {
  const auto data = [&](size_t i) -> const void* {
    if (a.is_none(i)) return nullptr;
    const ConstantPtr& tensor = owners.emplace_back(std::get<ConstantPtr>(a[i]));
    require(same_strides(tensor->sizes, tensor->strides, contiguous_strides(tensor->sizes)));
    return tensor->pin();
  };
  const auto optional = [&](size_t i) {
    return a.is_none(i) ? std::nullopt : std::optional(a.integer(i));
  };
  const Dims shape = a.integers(5);
  return {.tiles = static_cast<const uint8_t*>(data(1)),
          .scales = static_cast<const float*>(data(2)),
          .bias = static_cast<const float*>(data(3)),
          .bits = static_cast<int>(a.integer(6)),
          .outputs = shape[0] / groups,
          .k_size = shape.from(1).product(),
          .group_size = optional(7),
          .activation_group = optional(8),
          .activation = quantized::activation_named(a.text(9)).value_or(ActivationFunction{})};
}

Value quantized_linear(Arguments& a) {
  Node* x = a.floats(0);
  require(x->rank() >= 1);
  const int64_t outputs = checked_sizes(a, {1, x->sizes[-1]})[1];
  op::QuantizedLinear linear{};
  linear.layer = packed_layer(a, 1, linear.tensors);
  return a.graph.add(std::move(linear), {x}, x->sizes.with(-1, outputs));
}

Value quantized_convolution(Arguments& a) {
  Node* x = a.floats(0);
  require(x->rank() == 4);
  const Dims sizes = checked_sizes(a, x->sizes);
  const Dims shape = a.integers(5);
  const int64_t groups = a.integer(13);
  const auto axis = [&](int i) {
    return WindowAxis{x->sizes[2 + i], shape[2 + i], a.integers(10, 2)[i], a.integers(11, 2)[i],
                      a.integers(12, 2)[i]};
  };
  op::QuantizedConvolution convolution{};
  convolution.layer = packed_layer(a, groups, convolution.tensors);
  convolution.epilogue.activation = convolution.layer.activation;
  convolution.problem = {.batch = x->sizes[0],
                         .channels = x->sizes[1],
                         .groups = groups,
                         .height = axis(0),
                         .width = axis(1),
                         .channels_last = true,
                         .depthwise = groups > 1 && groups == shape[0] && shape[1] == 1,
                         .input = nullptr,
                         .output = nullptr};
  return a.graph.add(std::move(convolution), {x}, sizes);
}

}  // namespace

std::span<const Lowering> quantized_lowerings() {
  using enum Lowering::Result;
  static const Lowering table[] = {
      {"jitney::quantized_linear", contiguous, quantized_linear, true},
      {"jitney::quantized_conv2d", like_first, quantized_convolution, true},
  };
  return table;
}

}  // namespace jitney::engine
