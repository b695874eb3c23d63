// The engine runs the same kernels, and keeps the codes between them.
#include "ops/torch/quantized/static.h"

#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <cmath>

#include "ops/torch/adapter.h"

namespace jitney::quantized {
namespace {

// The codes of a dense float32 CPU tensor, with its strides.
struct QuantizedTensor {
  QuantizedTensor(const at::Tensor& floats, int8::Quantization quantization)
      : codes(at::detail::empty_strided_cpu(floats.sizes(), floats.strides(), at::kByte)),
        source{codes.const_data_ptr(), true, quantization} {
    run_kernel<int8::Requantize>(
        int8::Requantize::Problem{1,
                                  1,
                                  floats.numel(),
                                  {floats.const_data_ptr()},
                                  nullptr,
                                  {codes.mutable_data_ptr(), true, quantization},
                                  &has_nan});
  }

  at::Tensor codes;
  int8::Source source;
  bool has_nan = false;
};

at::Tensor dense_floats(const at::Tensor& x, at::MemoryFormat format) {
  return x.to(at::kCPU, at::kFloat).contiguous(format);
}

void check_floating(const char* op, const at::Tensor& input) {
  TORCH_CHECK(input.is_floating_point(), op, ": input has dtype ", dtype_name(input),
              "; convert it to float32");
}

at::Tensor round_to_codes(const at::Tensor& input, double scale, int64_t zero_point) {
  constexpr const char* kName = "quantized_round";
  check_floating(kName, input);
  const int8::Quantization quantization = checked_quantization(kName, scale, zero_point);
  const at::MemoryFormat format = input.suggest_memory_format();
  if (input.is_meta() || input.numel() == 0)
    return empty_on(input, input.sym_sizes(), input.scalar_type(), format);
  const at::Tensor x = dense_floats(input, format);
  const QuantizedTensor rounded(x, quantization);
  const at::Tensor output = empty_on_cpu(x.sizes(), at::kFloat, format);
  run_kernel<int8::Requantize>(int8::Requantize::Problem{
      1, 1, x.numel(), rounded.source, nullptr, {output.mutable_data_ptr()}, nullptr});
  if (rounded.has_nan) output.masked_fill_(x.isnan(), NAN);
  return output.to(input.options());
}

at::Tensor mean_of_codes(const at::Tensor& input, double scale, int64_t zero_point) {
  constexpr const char* kName = "quantized_mean";
  check_floating(kName, input);
  const int8::Quantization quantization = checked_quantization(kName, scale, zero_point);
  TORCH_CHECK(input.dim() == 3 || input.dim() == 4, kName, ": input has shape ", input.sym_sizes(),
              ", expected [N, C, H, W] or [C, H, W]");
  if (input.dim() == 3) return mean_of_codes(input.unsqueeze(0), scale, zero_point).squeeze_(0);
  const c10::SymDimVector sizes{input.sym_size(0), input.sym_size(1), 1, 1};
  if (input.is_meta()) return empty_on(input, sizes, input.scalar_type());
  if (input.numel() == 0) return empty_on(input, sizes, input.scalar_type()).fill_(NAN);
  const int64_t pixels = input.size(2) * input.size(3);
  TORCH_CHECK(pixels <= int8::Mean::kMaxPixels, kName, ": the image has ", pixels,
              " pixels, and the limit is ", int8::Mean::kMaxPixels, "; resize it");
  const at::Tensor x = dense_floats(input, at::MemoryFormat::ChannelsLast);
  const QuantizedTensor rounded(x, quantization);
  const at::Tensor output = empty_on(x, sizes, at::kFloat);
  run_kernel<int8::Mean>(int8::Mean::Problem{x.size(0), pixels, x.size(1), rounded.source,
                                             output.mutable_data_ptr<float>()});
  if (rounded.has_nan) output.masked_fill_(x.isnan().any({2, 3}, true), NAN);
  return output.to(input.options());
}

void register_static_operators(torch::Library& m) {
  m.impl("quantized_round", TORCH_FN(round_to_codes));
  m.impl("quantized_mean", TORCH_FN(mean_of_codes));
}

JITNEY_REGISTER_FOR_ALL_DEVICES(register_static_operators)

TORCH_LIBRARY_IMPL(jitney, Autograd, m) {
  m.impl("quantized_round", torch::autograd::autogradNotImplementedFallback());
  m.impl("quantized_mean", torch::autograd::autogradNotImplementedFallback());
}

}  // namespace

int8::Quantization checked_quantization(const char* op, double scale, int64_t zero_point) {
  TORCH_CHECK(scale >= kMinInputScale && scale <= kMaxInputScale, op, ": the scale is ", scale,
              ", expected 1e-30 to 1e30");
  TORCH_CHECK(zero_point >= 0 && zero_point <= 255, op, ": the zero point is ", zero_point,
              ", expected 0 to 255");
  return {static_cast<float>(scale), static_cast<int32_t>(zero_point)};
}

at::Tensor static_conv2d(const Layer& layer, int64_t groups, const WindowAxis& height,
                         const WindowAxis& width, int8::Quantization quantization,
                         const at::Tensor& images) {
  constexpr auto kChannelsLast = at::MemoryFormat::ChannelsLast;
  const at::Tensor x = dense_floats(images, kChannelsLast);
  const QuantizedTensor rounded(x, quantization);
  const int8::Filter filter{groups, layer.outputs, x.size(1) / groups, height.kernel, width.kernel};
  const at::Tensor packed = empty_on_cpu({int8::Pack::size(filter, cpu::active_isa())}, at::kFloat);
  run_kernel<int8::Pack>(
      int8::Pack::Problem{filter, layer.tiles, layer.scales, layer.bias, quantization},
      packed.mutable_data_ptr<float>());

  const at::Tensor output =
      empty_on_cpu({x.size(0), groups * layer.outputs, height.output_size(), width.output_size()},
                   at::kFloat, kChannelsLast);
  const auto strides = [](const at::Tensor& of) {
    const int64_t row = of.size(3) * of.size(1);
    return ImageStrides{of.size(2) * row, 0, row, of.size(1)};
  };
  const int8::Convolution::Problem problem{.filter = filter,
                                           .batch = x.size(0),
                                           .height = height,
                                           .width = width,
                                           .input_strides = strides(x),
                                           .output_strides = strides(output),
                                           .channel_stride = 1,
                                           .packed = packed.const_data_ptr<float>(),
                                           .input = rounded.source,
                                           .residual = {},
                                           .activation = layer.activation,
                                           .output = {output.mutable_data_ptr()}};
  const cpu::Executor executor = cpu::torch_executor();
  const at::Tensor scratch =
      empty_on_cpu({int8::Convolution::scratch(problem).total(executor.threads)}, at::kFloat);
  cpu::dispatch<int8::Convolution>(cpu::active_isa(), problem, scratch.mutable_data_ptr<float>(),
                                   executor);
  if (rounded.has_nan) output.masked_fill_(x.isnan().any({1, 2, 3}, true), NAN);
  return output;
}

}  // namespace jitney::quantized
