// jitney's quantized operators. The two layers' first ten arguments are the same.
#include <cmath>

#include "runtime/engine/program/lowering.h"

namespace jitney::engine {
namespace {

// The float weight's sizes.
Dims weight_sizes(const Arguments& a, int rank) {
  const Dims shape = a.integers(5);
  const auto is_in_range = [](int64_t size) { return size >= 1 && size <= quantized::kMaxSize; };
  require(a.integer(4) == quantized::kFormatVersion && shape.size() == rank &&
          std::ranges::all_of(shape, is_in_range) &&
          shape.from(1).product() <= quantized::kMaxSize &&
          shape.from(2).product() <= quantized::kMaxTaps);
  return shape;
}

bool is_depthwise_layer(const Dims& shape, int64_t groups) {
  return groups > 1 && groups == shape[0] && shape[1] == 1;
}

// Checks the packed tensors, which come from a file, and adds them to `owners`.
quantized::Layer packed_layer(const Arguments& a, int64_t groups,
                              std::vector<ConstantPtr>& owners) {
  const auto data = [&](size_t i, DType dtype, const Dims& sizes) -> const void* {
    require(std::holds_alternative<ConstantPtr>(a[i]), "its weights are not constant");
    const ConstantPtr& tensor = owners.emplace_back(std::get<ConstantPtr>(a[i]));
    require(tensor->dtype == dtype && tensor->sizes == sizes &&
            same_strides(sizes, tensor->strides, contiguous_strides(sizes)));
    return tensor->pin();
  };
  const auto group = [&](size_t i) -> std::optional<int64_t> {
    if (a.is_none(i)) return std::nullopt;
    const int64_t size = a.integer(i);
    require(size >= 1 && size <= quantized::kMaxSize && size % quantized::kChunk == 0);
    return size;
  };
  const Dims shape = a.integers(5);
  const int64_t bits = a.integer(6);
  const int64_t k_size = shape.from(1).product();
  const bool depthwise = is_depthwise_layer(shape, groups);
  const std::optional<int64_t> group_size = group(7);
  const std::optional<ActivationFunction> activation = quantized::activation_named(a.text(9));
  require(bits >= 2 && bits <= 8 && activation && !(depthwise && group_size));
  const quantized::PackedSizes packed(groups, shape[0] / groups, k_size, depthwise);
  const Dims scales{packed.blocks, ceil_div(k_size, group_size.value_or(k_size)),
                    quantized::kBlock};
  return {.tiles = static_cast<const uint8_t*>(
              data(1, DType::uint8, {packed.tiles, bits, quantized::kLineBytes})),
          .scales = static_cast<const float*>(data(2, DType::float32, scales)),
          .bias = a.is_none(3) ? nullptr
                               : static_cast<const float*>(data(3, DType::float32, {shape[0]})),
          .bits = static_cast<int>(bits),
          .outputs = shape[0] / groups,
          .k_size = k_size,
          .group_size = group_size,
          .activation_group = group(8),
          .activation = activation.value_or(ActivationFunction{})};
}

// From a scale and the zero point after it.
int8::Quantization quantization_at(const Arguments& a, size_t i) {
  require(a.number(i) >= quantized::kMinInputScale && a.number(i) <= quantized::kMaxInputScale &&
          a.integer(i + 1) >= 0 && a.integer(i + 1) <= UINT8_MAX);
  return {static_cast<float>(a.number(i)), static_cast<int32_t>(a.integer(i + 1))};
}

// A layer whose input has the fixed scale that is argument `scale`.
Node* static_layer(Arguments& a, Node* x, const Dims& sizes, int64_t groups,
                   const std::array<WindowAxis, 3>& axes, size_t scale) {
  std::vector<ConstantPtr> tensors;
  const quantized::Layer layer = packed_layer(a, groups, tensors);
  const int8::Quantization input = quantization_at(a, scale);
  require(layer.bits == 8 && !layer.group_size && layer.k_size <= int8::kMaxSumLength);
  // No code stands for NaN, so none may arise between the layers.
  const auto is_moderate = [](const float* values, int64_t count, float factor) {
    return std::all_of(values, values + count,
                       [&](float v) { return std::abs(v * factor) < 1e20F; });
  };
  require(is_moderate(layer.scales, tensors[1]->sizes.product(), input.scale) &&
              is_moderate(layer.bias, layer.bias == nullptr ? 0 : sizes[1], 1),
          "its scales or its bias are huge or not finite");
  tensors.resize(3);
  const int8::Filter filter{groups, layer.outputs, x->sizes[1] / groups, axes[1].kernel,
                            axes[2].kernel};
  return a.graph.add(op::Int8Convolution{tensors[0],
                                         tensors[1],
                                         tensors[2],
                                         filter,
                                         axes,
                                         input,
                                         {.activation = layer.activation}},
                     {a.graph.quantize(x, input)}, sizes);
}

constexpr WindowAxis kOnePixel{1, 1, 1, 0, 1};

Value quantized_linear(Arguments& a) {
  Node* x = a.floats(0);
  const Dims shape = weight_sizes(a, 2);
  require(x->rank() >= 1 && x->sizes[-1] == shape[1]);
  const int64_t outputs = shape[0];
  if (!a.is_none(10)) {
    const int64_t rows = x->sizes.with(-1, 1).product();
    Node* y = static_layer(a, a.graph.reshape(x, {rows, x->sizes[-1], 1, 1}), {rows, outputs, 1, 1},
                           1, {kOnePixel, kOnePixel, kOnePixel}, 10);
    return a.graph.reshape(y, x->sizes.with(-1, outputs));
  }
  op::QuantizedLinear linear{};
  linear.layer = packed_layer(a, 1, linear.tensors);
  return a.graph.add(std::move(linear), {x}, x->sizes.with(-1, outputs));
}

Value quantized_convolution(Arguments& a) {
  Node* x = a.floats(0);
  const Dims shape = weight_sizes(a, 4);
  const int64_t groups = a.integer(13);
  require(x->rank() == 4 && groups >= 1 && shape[0] % groups == 0 &&
          x->sizes[1] == groups * shape[1]);
  const auto axis = [&](int i) {
    const WindowAxis w{x->sizes[2 + i], shape[2 + i], a.integers(10, 2)[i], a.integers(11, 2)[i],
                       a.integers(12, 2)[i]};
    require(w.stride >= 1 && w.padding >= 0 && w.dilation >= 1 &&
            std::max({w.stride, w.padding, w.dilation}) <= quantized::kMaxTaps);
    require(w.size + 2 * w.padding >= w.dilated_kernel());
    require(w.padding <= 16 * w.size + 64, "its padding is far larger than its input");
    return w;
  };
  const Dims sizes{x->sizes[0], shape[0], axis(0).output_size(), axis(1).output_size()};
  if (!a.is_none(14)) return static_layer(a, x, sizes, groups, {kOnePixel, axis(0), axis(1)}, 14);
  op::QuantizedConvolution convolution{};
  convolution.layer = packed_layer(a, groups, convolution.tensors);
  convolution.epilogue.activation = convolution.layer.activation;
  convolution.problem = {.batch = x->sizes[0],
                         .channels = x->sizes[1],
                         .groups = groups,
                         .height = axis(0),
                         .width = axis(1),
                         .channels_last = true,
                         .depthwise = is_depthwise_layer(shape, groups),
                         .input = nullptr,
                         .output = nullptr};
  return a.graph.add(std::move(convolution), {x}, sizes);
}

Value quantized_round(Arguments& a) {
  Node* x = a.floats(0);
  const int8::Quantization q = quantization_at(a, 1);
  return a.graph.add(op::Requantize{q, std::nullopt}, {a.graph.quantize(x, q)}, x->sizes);
}

Value quantized_mean(Arguments& a) {
  Node* x = a.floats(0);
  require(x->rank() == 4 && x->sizes.from(2).product() <= int8::Mean::kMaxPixels);
  const Dims sizes = x->sizes.first(2) + Dims{1, 1};
  const int8::Quantization q = quantization_at(a, 1);
  return a.graph.add(op::Int8Mean{q}, {a.graph.quantize(x, q)}, sizes);
}

}  // namespace

std::span<const Lowering> quantized_lowerings() {
  using enum Lowering::Result;
  static const Lowering table[] = {
      {"jitney::quantized_linear", contiguous, quantized_linear, true},
      {"jitney::quantized_conv2d", like_first, quantized_convolution, true},
      {"jitney::quantized_round", like_first, quantized_round, true},
      {"jitney::quantized_mean", contiguous, quantized_mean, true},
  };
  return table;
}

}  // namespace jitney::engine
