// Checks the quantized layers' arguments, allocates their results and calls the kernels.
// Packed tensors come from files, so every size that a kernel relies on is checked on each call.
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "ops/kernels/isa/sizes.h"
#include "ops/kernels/quantized/kernel.h"
#include "ops/torch/adapter.h"
#include "ops/torch/implementation.h"
#include "ops/torch/quantized/device.h"
#include "ops/torch/quantized/static.h"

namespace jitney::quantized {
namespace {

using at::Tensor;

// The arguments that both operators take.
struct LayerArguments {
  const char* op;
  const Tensor& weight;
  const Tensor& scales;
  Tensor bias;
  int64_t version;
  at::IntArrayRef shape;
  int64_t bits;
  std::optional<int64_t> group_size, activation_group;
  std::string_view activation;
  std::optional<double> input_scale;
  int64_t input_zero_point;
};

void check_settings(const LayerArguments& p, const Tensor& input, size_t rank) {
  TORCH_CHECK(p.version == kFormatVersion, p.op, ": the weights are in packed format ", p.version,
              " and this jitney reads format ", kFormatVersion, "; upgrade jitney");
  check_same_device(p.op, input, {&p.weight, &p.scales, &p.bias});
  TORCH_CHECK(input.is_floating_point(), p.op, ": input has dtype ", dtype_name(input),
              "; convert it to float32");
  TORCH_CHECK(p.bits >= 2 && p.bits <= 8, p.op, ": bits is ", p.bits,
              ", expected 2 to 8 (ternary weights take 2)");
  const auto in_range = [](int64_t size) { return size >= 1 && size <= kMaxSize; };
  TORCH_CHECK(p.shape.size() == rank && std::ranges::all_of(p.shape, in_range), p.op, ": shape is ",
              p.shape, ", expected the float weight's ", rank, " sizes, each from 1 to ", kMaxSize);
  for (const auto& [name, size] :
       {std::pair{"group_size", p.group_size}, {"activation_group", p.activation_group}}) {
    TORCH_CHECK(!size || (in_range(*size) && *size % kChunk == 0), p.op, ": ", name, " is ", *size,
                ", expected None or a positive multiple of ", kChunk);
  }
}

void check_tensor(const LayerArguments& p, const char* name, const Tensor& tensor,
                  at::ScalarType dtype, at::IntArrayRef sizes) {
  TORCH_CHECK(
      tensor.scalar_type() == dtype && tensor.sym_sizes() == c10::fromIntArrayRefSlow(sizes), p.op,
      ": ", name, " is ", dtype_name(tensor), " ", tensor.sym_sizes(), ", expected ",
      c10::getDtypeNames(dtype).first, " ", sizes, " for shape ", p.shape, " at ", p.bits,
      " bits; quantize the model again, and do not cast it afterwards");
}

ActivationFunction parse_activation(const LayerArguments& p) {
  const std::optional<ActivationFunction> function = activation_named(p.activation);
  TORCH_CHECK(
      function, p.op, ": activation is '", p.activation,
      "'; use one of none, relu, relu6, gelu, gelu_tanh, silu, sigmoid, hardsigmoid, hardswish");
  return *function;
}

// A Layer whose sizes have been checked, and the contiguous tensors that it points into.
class CheckedLayer {
 public:
  CheckedLayer(const LayerArguments& p, int64_t groups, int64_t k_size, bool depthwise) {
    const int64_t outputs = p.shape[0] / groups;
    const auto [blocks, tiles] = PackedSizes(groups, outputs, k_size, depthwise);
    TORCH_CHECK(!depthwise || !p.group_size, p.op,
                ": a depthwise layer has one scale per channel; pass group_size=None");
    check_tensor(p, "weight", p.weight, at::kByte, {tiles, p.bits, kLineBytes});
    check_tensor(p, "scales", p.scales, at::kFloat,
                 {blocks, p.group_size ? ceil_div(k_size, *p.group_size) : 1, kBlock});
    if (p.bias.defined()) check_tensor(p, "bias", p.bias, at::kFloat, {p.shape[0]});
    layer_.bits = static_cast<int>(p.bits);
    layer_.outputs = outputs;
    layer_.k_size = k_size;
    layer_.group_size = p.group_size;
    layer_.activation_group = p.activation_group;
    layer_.activation = parse_activation(p);
    if (p.input_scale) {
      input_ = checked_quantization(p.op, *p.input_scale, p.input_zero_point);
      TORCH_CHECK(p.bits == 8 && !p.group_size && k_size <= int8::kMaxSumLength, p.op,
                  ": input_scale needs bits=8, group_size=None and at most ", int8::kMaxSumLength,
                  " weights for each output");
    }
    if (p.weight.is_meta()) return;
    const auto readable = [&](const Tensor& x) { return (input_ ? x.cpu() : x).contiguous(); };
    tensors_.tiles = readable(p.weight);
    tensors_.scales = readable(p.scales);
    layer_.tiles = tensors_.tiles.const_data_ptr<uint8_t>();
    layer_.scales = tensors_.scales.const_data_ptr<float>();
    if (!p.bias.defined()) return;
    tensors_.bias = readable(p.bias);
    layer_.bias = tensors_.bias.const_data_ptr<float>();
  }

  [[nodiscard]] const Layer& get() const { return layer_; }
  [[nodiscard]] const LayerTensors& tensors() const { return tensors_; }
  // The fixed quantization of a static layer's input.
  [[nodiscard]] const std::optional<int8::Quantization>& input() const { return input_; }

 private:
  std::optional<int8::Quantization> input_;
  Layer layer_{};
  LayerTensors tensors_;
};

Tensor linear(const Tensor& input, const Tensor& weight, const Tensor& scales,
              const std::optional<Tensor>& bias, int64_t version, at::IntArrayRef shape,
              int64_t bits, std::optional<int64_t> group_size,
              std::optional<int64_t> activation_group, std::string_view activation,
              std::optional<double> input_scale, int64_t input_zero_point) {
  const LayerArguments p{"quantized_linear",
                         weight,
                         scales,
                         bias.value_or(Tensor()),
                         version,
                         shape,
                         bits,
                         group_size,
                         activation_group,
                         activation,
                         input_scale,
                         input_zero_point};
  check_settings(p, input, 2);
  const CheckedLayer layer(p, 1, shape[1], false);
  TORCH_CHECK(input.dim() >= 1 && input.sym_size(-1) == shape[1], p.op, ": input has shape ",
              input.sym_sizes(), ", expected [..., ", shape[1], "]");
  c10::SymDimVector sizes(input.sym_sizes().begin(), input.sym_sizes().end());
  sizes.back() = shape[0];
  const bool has_work = !input.is_meta() && input.numel() > 0;
  if (const auto& quantization = layer.input(); quantization && has_work) {
    const WindowAxis one{1, 1, 1, 0, 1};
    const Tensor images = input.reshape({-1, shape[1], 1, 1});
    return static_conv2d(layer.get(), 1, one, one, *quantization, images)
        .view_symint(sizes)
        .to(input.options(), false, /*copy=*/true);
  }
  if (has_work && implementation_for(input) != Implementation::cpu) {
    const NoAutocast in_full_precision;
    const Tensor rows = as_dtype(input, at::kFloat).contiguous();
    const bool flat = rows.dim() == 2;
    const Tensor result =
        linear_on_device(layer.get(), layer.tensors(), flat ? rows : rows.view({-1, shape[1]}));
    return as_dtype(flat ? result : result.view_symint(sizes), input.scalar_type());
  }
  const Tensor output = empty_on(input, sizes, at::kFloat);
  if (has_work) {
    const Tensor rows = as_dtype(input, at::kFloat).contiguous();
    run_kernel<Linear>(layer.get(), Linear::Problem{.rows = rows.numel() / shape[1],
                                                    .input = rows.const_data_ptr<float>(),
                                                    .output = output.mutable_data_ptr<float>()});
  }
  return as_dtype(output, input.scalar_type());
}

// Checks an argument that is one value or a (height, width) pair, and returns its value for `axis`.
int64_t value_for_axis(size_t axis, const char* name, at::IntArrayRef values, int64_t minimum) {
  const auto in_range = [&](int64_t value) { return value >= minimum && value <= kMaxTaps; };
  TORCH_CHECK((values.size() == 1 || values.size() == 2) && std::ranges::all_of(values, in_range),
              "quantized_conv2d: ", name, " is ", values, ", expected one or two values from ",
              minimum, " to ", kMaxTaps);
  return values[axis % values.size()];
}

Tensor conv2d(const Tensor& any_input, const Tensor& weight, const Tensor& scales,
              const std::optional<Tensor>& bias, int64_t version, at::IntArrayRef shape,
              int64_t bits, std::optional<int64_t> group_size,
              std::optional<int64_t> activation_group, std::string_view activation,
              at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation,
              int64_t groups, std::optional<double> input_scale, int64_t input_zero_point) {
  const LayerArguments p{"quantized_conv2d",
                         weight,
                         scales,
                         bias.value_or(Tensor()),
                         version,
                         shape,
                         bits,
                         group_size,
                         activation_group,
                         activation,
                         input_scale,
                         input_zero_point};
  const bool batched = any_input.dim() != 3;
  const Tensor input = batched ? any_input : any_input.unsqueeze(0);
  check_settings(p, input, 4);
  TORCH_CHECK(groups >= 1 && shape[0] % groups == 0, p.op, ": groups is ", groups,
              ", expected a divisor of the ", shape[0], " output channels");
  const int64_t taps = shape[2] * shape[3];
  TORCH_CHECK(taps <= kMaxTaps && taps * shape[1] <= kMaxSize, p.op, ": shape is ", shape,
              ", and a filter may have at most ", kMaxTaps, " taps and ", kMaxSize, " weights");
  const bool depthwise = groups > 1 && groups == shape[0] && shape[1] == 1;
  const CheckedLayer layer(p, groups, taps * shape[1], depthwise);
  TORCH_CHECK(input.dim() == 4 && input.sym_size(1) == groups * shape[1], p.op,
              ": input has shape ", input.sym_sizes(), ", expected [N, ", groups * shape[1],
              ", H, W]");

  WindowAxis axes[2] = {};
  c10::SymDimVector sizes{input.sym_size(0), shape[0]};
  for (size_t i = 0; i < 2; ++i) {
    WindowAxis& axis = axes[i];
    axis.kernel = shape[2 + i];
    axis.stride = value_for_axis(i, "stride", stride, 1);
    axis.padding = value_for_axis(i, "padding", padding, 0);
    axis.dilation = value_for_axis(i, "dilation", dilation, 1);
    const c10::SymInt& side = input.sym_sizes()[2 + i];
    const int64_t minimum = std::max<int64_t>(1, axis.dilated_kernel() - 2 * axis.padding);
    TORCH_CHECK(side >= minimum, p.op, ": input has shape ", input.sym_sizes(),
                ", and the kernel needs a ", i == 0 ? "height" : "width", " of at least ", minimum);
    // axis.output_size(), for an input size that may be symbolic.
    sizes.push_back((side + 2 * axis.padding - axis.dilated_kernel()) / axis.stride + 1);
  }
  const at::MemoryFormat format = input.suggest_memory_format();
  const Tensor output = empty_on(input, sizes, at::kFloat, format);
  const bool has_work = !input.is_meta() && output.numel() > 0;
  for (int i = 0; i < 2 && has_work; ++i) axes[i].size = input.size(2 + i);
  if (const auto& quantization = layer.input(); quantization && has_work) {
    output.copy_(static_conv2d(layer.get(), groups, axes[0], axes[1], *quantization, input));
  } else if (has_work) {
    const Tensor images = as_dtype(input, at::kFloat).contiguous(format);
    const Conv2d::Problem problem{.batch = input.size(0),
                                  .channels = input.size(1),
                                  .groups = groups,
                                  .height = axes[0],
                                  .width = axes[1],
                                  .channels_last = format == at::MemoryFormat::ChannelsLast,
                                  .depthwise = depthwise,
                                  .input = images.const_data_ptr<float>(),
                                  .output = output.mutable_data_ptr<float>()};
    if (implementation_for(input) == Implementation::cpu) {
      run_kernel<Conv2d>(layer.get(), problem);
    } else {
      const NoAutocast in_full_precision;
      output.copy_(conv2d_on_device(layer.get(), layer.tensors(), problem, images));
    }
  }
  Tensor y = as_dtype(output, input.scalar_type());
  if (!batched) y.squeeze_(0);
  return y;
}

void register_operators(torch::Library& m) {
  m.impl("quantized_linear", TORCH_FN(linear));
  m.impl("quantized_conv2d", TORCH_FN(conv2d));
}

JITNEY_REGISTER_FOR_ALL_DEVICES(register_operators)

// Quantization has no useful gradient, so a backward pass through these operators raises an error.
TORCH_LIBRARY_IMPL(jitney, Autograd, m) {
  m.impl("quantized_linear", torch::autograd::autogradNotImplementedFallback());
  m.impl("quantized_conv2d", torch::autograd::autogradNotImplementedFallback());
}

}  // namespace
}  // namespace jitney::quantized
