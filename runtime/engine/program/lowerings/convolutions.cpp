// Convolutions, plain and transposed.
#include "runtime/engine/program/lowering.h"

namespace jitney::engine {
namespace {

// Keeps the arithmetic on window positions from overflowing.
constexpr int64_t kMaxWindowArgument = 1 << 20;

struct ConvolutionSettings {
  Dims stride, padding, dilation;
  int64_t groups;
  bool transposed = false;
  Dims end_padding = {};  // After the input, or after the output if it is transposed.
};

int64_t transposed_size(const WindowAxis& axis, int64_t output_padding) {
  require(output_padding < std::max(axis.stride, axis.dilation));
  // Every phase of the output must have a tap.
  require(axis.stride == 1 || (axis.dilation == 1 && axis.kernel >= axis.stride));
  return (axis.size - 1) * axis.stride - 2 * axis.padding + axis.dilated_kernel() + output_padding;
}

// The input, the weight and the bias are the first three arguments.
Value convolve(Arguments& a, const ConvolutionSettings& s) {
  const int spatial = s.stride.size();
  const ConstantPtr& weight = a.weight(a[1], spatial + 2);
  Node* x = a.floats(0);
  const bool has_batch = x->rank() == spatial + 2;
  if (!has_batch) x = a.graph.reshape(x, Dims{1} + x->sizes);
  require(x->rank() == spatial + 2 && s.groups > 0 && weight->sizes[0] % s.groups == 0);
  const int64_t per_group = weight->sizes[1] * s.groups;
  const int64_t outputs = s.transposed ? per_group : weight->sizes[0];
  require(x->sizes[1] == (s.transposed ? weight->sizes[0] : per_group));
  require(weight->sizes.product() / outputs <= kernels::kMaxSumLength, "its sums are too long");
  const bool is_depthwise =
      outputs == s.groups && x->sizes[1] == s.groups && !s.transposed && spatial < 3;
  require(s.groups == 1 || is_depthwise || outputs / s.groups >= 2,
          "its groups have too few outputs to fill a vector");

  op::Convolution convolution{weight, s.transposed, s.groups, {}, {}};
  convolution.axes.fill({1, 1, 1, 0, 1});
  convolution.epilogue.bias = a.parameter(a[2], {outputs});
  Dims sizes{x->sizes[0], outputs};
  for (int i = 0; i < spatial; ++i) {
    const int64_t end = s.end_padding.empty() ? 0 : s.end_padding[i];
    require(std::min({s.stride[i] - 1, s.dilation[i] - 1, s.padding[i], end}) >= 0 &&
            std::max({s.stride[i], s.dilation[i], s.padding[i], end}) <= kMaxWindowArgument);
    const WindowAxis& axis = convolution.axes[3 - spatial + i] = {
        x->sizes[2 + i], weight->sizes[2 + i], s.stride[i],
        s.padding[i],    s.dilation[i],        s.transposed ? 0 : end};
    require(s.transposed || axis.size + 2 * axis.padding + end >= axis.dilated_kernel());
    sizes.push_back(s.transposed ? transposed_size(axis, end) : axis.output_size());
  }
  // The kernels read a padded copy of the input.
  Dims padded = x->sizes;
  for (int i = 1; i <= spatial; ++i) {
    const WindowAxis& axis = convolution.axes[3 - i];
    padded[-i] += s.transposed ? 2 * axis.dilated_kernel() / axis.stride
                               : 2 * axis.padding + axis.extra_end_padding;
  }
  require(
      padded.product() / 32 <= std::max({x->sizes.product(), sizes.product(), kMaxWindowArgument}),
      "its padding is far larger than its input");
  Node* y = a.graph.add(std::move(convolution), {x}, sizes);
  return has_batch ? y : a.graph.reshape(y, sizes.from(1));
}

int spatial_rank(const Arguments& a) {
  const int spatial = a.sizes_of(a[1]).size() - 2;
  require(spatial >= 1 && spatial <= 3);
  return spatial;
}

Value general_convolution(Arguments& a) {
  const int n = spatial_rank(a);
  require(a.sizes_of(a[0]).size() == n + 2);
  const Dims output_padding = a.integers(7, n);
  require(a.flag(6) || output_padding == Dims::filled(n, 0));
  return convolve(a, {a.integers(3, n), a.integers(4, n), a.integers(5, n), a.integer(8), a.flag(6),
                      output_padding});
}

// The padding is a list, "valid" or "same".
Value convolve_with_padding(Arguments& a, int n) {
  ConvolutionSettings s{a.integers(3, n), Dims::filled(n, 0), a.integers(5, n), a.integer(6)};
  if (!std::holds_alternative<std::string>(a[4])) {
    s.padding = a.integers(4, n);
  } else if (a.text(4) != "valid") {
    require(a.text(4) == "same" && s.stride == Dims::filled(n, 1) && spatial_rank(a) == n);
    for (int i = 0; i < n; ++i) {
      require(s.dilation[i] > 0 && s.dilation[i] <= kMaxWindowArgument);
      const int64_t total = s.dilation[i] * (a.sizes_of(a[1])[2 + i] - 1);
      s.padding[i] = total / 2;
      s.end_padding.push_back(total % 2);
    }
  }
  return convolve(a, s);
}

template <int N>
Value transposed_convolution(Arguments& a) {
  return convolve(a, {a.integers(3, N), a.integers(4, N), a.integers(7, N), a.integer(6), true,
                      a.integers(5, N)});
}

}  // namespace

std::span<const Lowering> convolution_lowerings() {
  constexpr auto kNew = Lowering::Result::like_inputs;
  static const Lowering table[] = {
      {"convolution _convolution _convolution.deprecated", kNew, general_convolution},
      {"_convolution_mode", kNew,
       [](Arguments& a) { return convolve_with_padding(a, spatial_rank(a)); }},
      {"conv1d conv1d.padding", kNew, [](Arguments& a) { return convolve_with_padding(a, 1); }},
      {"conv2d conv2d.padding", kNew, [](Arguments& a) { return convolve_with_padding(a, 2); }},
      {"conv3d conv3d.padding", kNew, [](Arguments& a) { return convolve_with_padding(a, 3); }},
      {"conv_transpose1d", kNew, transposed_convolution<1>},
      {"conv_transpose2d.input", kNew, transposed_convolution<2>},
      {"conv_transpose3d.input", kNew, transposed_convolution<3>},
  };
  return table;
}

}  // namespace jitney::engine
