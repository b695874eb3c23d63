// The operators that stand for float layers with packed weights. Whatever the kernels do not take
// goes to torch's own operators, which then give the original's answer or its error.
#include <ATen/ops/conv1d.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/max_pool2d.h>
#include <torch/library.h>

#include "ops/kernels/isa/sizes.h"
#include "ops/torch/adapter.h"
#include "ops/torch/dense/packing.h"

namespace jitney::dense {
namespace {

using at::Tensor;
using Maybe = const std::optional<Tensor>&;
constexpr auto kChannelsLast = at::MemoryFormat::ChannelsLast;

void check_packed(const Tensor& packed, const Tensor& bias, const Layout& layout, int64_t k_size) {
  const int64_t columns = layout.parts * round_up(layout.outputs / layout.parts, layout.width);
  TORCH_CHECK(is_cpu_float32(packed) && is_cpu_float32(bias) && packed.is_contiguous() &&
                  bias.is_contiguous() && bias.numel() > 0 && packed.numel() == k_size * columns,
              "the packed weights are malformed");
}

// The residual add and the activation that follow a layer.
struct Epilogue {
  Maybe residual;
  int64_t residual_form, activation;
  double low, high;

  // Whether the kernel can do it all, for a result like `output`.
  [[nodiscard]] bool fits(const Tensor& output, at::MemoryFormat format) const {
    return !residual || (is_cpu_float32(*residual) && residual->sizes() == output.sizes() &&
                         residual->is_contiguous(format));
  }

  [[nodiscard]] FloatEpilogue result(const Tensor& bias, const Tensor& output, bool whole) const {
    return {.outputs = bias.numel(),
            .bias = bias.const_data_ptr<float>(),
            .residual = whole && residual ? residual->const_data_ptr<float>() : nullptr,
            .activation = {whole ? static_cast<Activation>(activation) : Activation::none,
                           static_cast<float>(low), static_cast<float>(high)},
            .output = output.mutable_data_ptr<float>()};
  }

  [[nodiscard]] Tensor by_torch(Tensor y) const {
    if (residual) y = add_residual(y, *residual, static_cast<ResidualForm>(residual_form));
    return activate_in_place(std::move(y), static_cast<Activation>(activation), low, high);
  }
};

Tensor linear(const Tensor& input, const Tensor& packed, const Tensor& bias, Maybe residual,
              int64_t residual_form, int64_t activation, double low, double high) {
  const Epilogue epilogue{residual, residual_form, activation, low, high};
  const int64_t k_size = packed.size(1);
  const Layout layout(bias.numel(), k_size, 1);
  check_packed(packed, bias, layout, k_size);
  if (!suits_kernels(input) || input.dim() == 0 || input.size(-1) != k_size) {
    return epilogue.by_torch(at::linear(input, unpack(packed, {bias.numel(), k_size}, 1), bias));
  }
  at::DimVector sizes(input.sizes());
  sizes.back() = bias.numel();
  Tensor output = empty_on_cpu(sizes, at::kFloat);
  const Tensor rows = input.contiguous();
  const bool whole = epilogue.fits(output, at::MemoryFormat::Contiguous);
  run_kernel<Multiply>(Linear{.rows = rows.numel() / k_size,
                              .k_size = k_size,
                              .input = rows.const_data_ptr<float>(),
                              .weights = packed.const_data_ptr<float>()},
                       epilogue.result(bias, output, whole));
  return whole ? output : epilogue.by_torch(output);
}

// Nothing if torch would refuse them.
std::optional<Windows> windows_over(const Tensor& images, at::IntArrayRef kernel,
                                    at::IntArrayRef stride, at::IntArrayRef padding,
                                    at::IntArrayRef dilation) {
  WindowAxis axes[2];
  for (size_t i = 0; i < 2; ++i) {
    const auto of = [&](at::IntArrayRef pair) { return pair.size() == 1 ? pair[0] : pair.at(i); };
    const WindowAxis a{images.sizes()[2 + i], of(kernel), of(stride), of(padding), of(dilation)};
    if (std::min({a.kernel, a.stride, a.dilation}) < 1 || a.padding < 0 ||
        a.size + 2 * a.padding <= a.dilation * (a.kernel - 1)) {
      return std::nullopt;
    }
    axes[i] = a;
  }
  return Windows{images.size(0), images.size(1), axes[0], axes[1], images.const_data_ptr<float>()};
}

Tensor channels_last(const Windows& windows, int64_t channels) {
  return empty_on_cpu(
      {windows.batch, channels, windows.height.output_size(), windows.width.output_size()},
      at::kFloat, kChannelsLast);
}

// `kernel` has one size or two, and the next three always two. Unless `any_strides`, the result has
// those that torch gives for contiguous weights.
Tensor convolution(const Tensor& input, const Tensor& packed, Maybe transformed, const Tensor& bias,
                   at::IntArrayRef kernel, at::IntArrayRef stride, at::IntArrayRef padding,
                   at::IntArrayRef dilation, int64_t groups, bool any_strides, Maybe residual,
                   int64_t residual_form, int64_t activation, double low, double high) {
  const Epilogue epilogue{residual, residual_form, activation, low, high};
  const bool flat = kernel.size() == 1;
  const int64_t sizes[] = {flat ? 1 : kernel.at(0), kernel.back()};
  TORCH_CHECK(sizes[0] > 0 && sizes[1] > 0, "the kernel is empty");
  const int64_t outputs = bias.numel();
  const int64_t channels = packed.size(1) / sizes[0] / sizes[1];  // Of one group.
  TORCH_CHECK(groups > 0 && outputs % groups == 0, "the outputs do not fall into ", groups,
              " groups");
  const Layout layout(outputs, channels, groups);
  check_packed(packed, bias, layout, sizes[0] * sizes[1] * channels);
  if (transformed) check_packed(*transformed, bias, layout, channels * kPoints * kPoints);

  Tensor images;
  std::optional<Windows> windows;
  const bool batched = input.dim() == std::ssize(kernel) + 2;
  if (suits_kernels(input) && (batched || input.dim() == std::ssize(kernel) + 1)) {
    images = batched ? input : input.unsqueeze(0);
    images = to_memory_format(flat ? images.unsqueeze(2) : images, kChannelsLast);
    windows = windows_over(images, sizes, stride, padding, dilation);
  }
  if (!windows || windows->channels != channels * groups) {
    const Tensor weight =
        unpack(packed, {outputs, channels, sizes[0], sizes[1]}, groups).contiguous();
    return epilogue.by_torch(
        flat ? at::conv1d(input, weight.squeeze(2), bias, stride.slice(1), padding.slice(1),
                          dilation.slice(1), groups)
             : at::conv2d(input, weight, bias, stride, padding, dilation, groups));
  }

  const Tensor output = channels_last(*windows, outputs);
  const bool stays = any_strides || (!flat && input.suggest_memory_format() == kChannelsLast);
  const bool whole =
      !residual || (stays && batched && !flat && epilogue.fits(output, kChannelsLast));
  const FloatEpilogue result = epilogue.result(bias, output, whole);
  const auto* weights = packed.const_data_ptr<float>();
  if (groups == 1) {
    const float* points = transformed ? transformed->const_data_ptr<float>() : nullptr;
    run_kernel<Multiply>(Convolution{*windows, weights, points}, result);
  } else {
    run_kernel<Multiply>(GroupedConvolution{*windows, groups, weights}, result);
  }
  Tensor y = stays ? output : to_memory_format(output, at::MemoryFormat::Contiguous);
  if (flat) y = y.squeeze(2);
  if (!batched) y = y.squeeze(0);
  return whole ? y : epilogue.by_torch(y);
}

// torch's own finds the indices too, which take twice the result's memory.
Tensor max_pool2d(const Tensor& input, at::IntArrayRef kernel, at::IntArrayRef stride,
                  at::IntArrayRef padding, at::IntArrayRef dilation, bool ceil_mode) {
  if (suits_kernels(input) && input.dim() == 4 && input.is_contiguous(kChannelsLast) &&
      input.suggest_memory_format() == kChannelsLast) {
    auto w = windows_over(input, kernel, stride.empty() ? kernel : stride, padding, dilation);
    const auto covers = [](const WindowAxis& a) {
      return a.dilation == 1 && 2 * a.padding <= a.kernel;
    };
    if (w && covers(w->height) && covers(w->width)) {
      for (WindowAxis* a : {&w->height, &w->width}) {
        // One more window, over what the others leave, unless it would begin past the input.
        if (ceil_mode && a->output_size() * a->stride < a->size + a->padding) {
          a->extra_end_padding = a->stride - 1;
        }
      }
      Tensor output = channels_last(*w, w->channels);
      run_kernel<MaxPool>(*w, output.mutable_data_ptr<float>());
      return output;
    }
  }
  return at::max_pool2d(input, kernel, stride, padding, dilation, ceil_mode);
}

Tensor channels_first(const Tensor& input) {
  return to_memory_format(input, at::MemoryFormat::Contiguous);
}

TORCH_LIBRARY_FRAGMENT(jitney_runtime, m) {
  m.def("channels_first(Tensor(a) input) -> Tensor(a)", channels_first);
  m.def(
      "linear(Tensor input, Tensor packed, Tensor bias, Tensor? residual, int residual_form, "
      "int activation, float low, float high) -> Tensor",
      linear);
  m.def(
      "convolution(Tensor input, Tensor packed, Tensor? transformed, Tensor bias, int[] kernel, "
      "int[] stride, int[] padding, int[] dilation, int groups, bool any_strides, "
      "Tensor? residual, int residual_form, int activation, float low, float high) -> Tensor",
      convolution);
  m.def(
      "max_pool2d(Tensor input, int[] kernel, int[] stride, int[] padding, int[] dilation, "
      "bool ceil_mode) -> Tensor",
      max_pool2d);
}

}  // namespace
}  // namespace jitney::dense
