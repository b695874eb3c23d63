#include "ops/torch/quantized/device.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_convolution.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/hardsigmoid.h>
#include <ATen/ops/hardswish.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/silu.h>

#include "ops/kernels/cuda/packed.h"
#include "ops/torch/implementation.h"

namespace jitney::quantized {
namespace {

// Takes the functions of activation_named().
at::Tensor activate_in_place(at::Tensor y, ActivationFunction function) {
  if (function.kind == Activation::none) return y;
  if (function.kind == Activation::clamp) return y.clamp_(function.low, function.high);
  if (function.kind == Activation::silu) return at::silu_(y);
  if (function.kind == Activation::sigmoid) return y.sigmoid_();
  if (function.kind == Activation::hardsigmoid) return at::hardsigmoid_(y);
  if (function.kind == Activation::hardswish) return at::hardswish_(y);
  return at::gelu_(y, function.kind == Activation::gelu ? "none" : "tanh");
}

using at::Tensor;

// With more rows, unpacking the weights once is faster than reading them packed for each row.
constexpr int64_t kMaxRowsForPackedKernel = 128;

// The signed codes as floats, with shape [tiles, quads, bytes of a line].
Tensor unpack_codes(const Tensor& tiles, int bits) {
  Tensor stored;
  for (int64_t width = 8; width >= 1; width /= 2) {
    if ((bits & width) == 0) continue;
    const int64_t below = bits & ~(2 * width - 1);
    const Tensor shifts = at::arange(0, 8, width, tiles.options()).unsqueeze(1);
    const Tensor plane = tiles.narrow(1, below, width).unsqueeze(2).bitwise_right_shift(shifts);
    const Tensor part = plane.bitwise_and((1 << width) - 1).flatten(1, 2).bitwise_left_shift(below);
    stored = stored.defined() ? stored | part : part;
  }
  return stored.to(at::kFloat).sub_(1 << (bits - 1));
}

// The float weights, with shape [groups * outputs, K].
Tensor dequantize_weights(const Layer& layer, const LayerTensors& tensors, int64_t groups,
                          bool depthwise) {
  const Tensor codes = unpack_codes(tensors.tiles, layer.bits);
  if (depthwise) {
    return codes.flatten().narrow(0, 0, layer.k_size * groups).view({-1, groups}).t() *
           tensors.scales.flatten().narrow(0, 0, groups).unsqueeze(1);
  }
  const auto rows_of = [&](const Tensor& blocks) {
    return blocks.reshape({groups, -1, blocks.size(2)}).narrow(1, 0, layer.outputs).flatten(0, 1);
  };
  const int64_t blocks = tensors.scales.size(0);
  const Tensor matrix = rows_of(codes.view({blocks, -1, kBlock, 4}).transpose(1, 2).flatten(2));
  Tensor scales = rows_of(tensors.scales.transpose(1, 2));
  if (scales.size(1) > 1) {
    scales = scales.repeat_interleave(*layer.group_size, 1).narrow(1, 0, layer.k_size);
  }
  return matrix.narrow(1, 0, layer.k_size) * scales;
}

// Quantizes `x` and dequantizes it again. Values along `axes` share a scale.
Tensor fake_quantize(const Tensor& x, at::IntArrayRef axes) {
  const Tensor largest = x.abs().amax(axes, /*keepdim=*/true);
  const Tensor inverse = largest.new_full({}, 127) / largest.clamp_min(0x1p-120);
  return ((x * inverse).round() * (largest / 127)).where(largest.isfinite(), NAN);
}

template <int Bits = 2, class F>
void with_bits(int bits, const F& body) {
  if (bits == Bits) return body(std::integral_constant<int, Bits>{});
  if constexpr (Bits < 8) with_bits<Bits + 1>(bits, body);
}

Tensor aligned_to_16_bytes(const Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0 ? tensor : tensor.clone();
}

template <class T>
cuda::Vec4<T>* as_vec4(const Tensor& tensor) {
  return static_cast<cuda::Vec4<T>*>(tensor.mutable_data_ptr());
}

Tensor linear_with_cuda_kernels(const Layer& layer, const LayerTensors& tensors,
                                const Tensor& rows) {
  const int64_t count = rows.size(0);
  const int64_t chunks = ceil_div(layer.k_size, kChunk);
  const Tensor tiles = aligned_to_16_bytes(tensors.tiles);
  const Tensor weight_scales = aligned_to_16_bytes(tensors.scales);
  const cuda::PackedWeights weights{
      layer.outputs,
      layer.k_size,
      weight_scales.size(1),
      static_cast<uint32_t>(layer.group_size ? *layer.group_size / kChunk : chunks),
      static_cast<const cuda::Vec4<cuda::Quad>*>(tiles.const_data_ptr()),
      static_cast<const cuda::Vec4<float>*>(weight_scales.const_data_ptr())};
  const auto quantize_rows = [&](cuda::Quad* codes, float* scales, float* values) {
    const cuda::QuantizeRows work{layer.k_size,
                                  layer.activation_group.value_or(chunks * kChunk),
                                  rows.const_data_ptr<float>(),
                                  codes,
                                  scales,
                                  values};
    run_cuda_kernel(rows, count * work.blocks_per_row(), work);
  };

  if (count > kMaxRowsForPackedKernel) {
    const Tensor x = at::empty(rows.sizes(), rows.options());
    quantize_rows(nullptr, nullptr, x.mutable_data_ptr<float>());
    const int64_t blocks = weight_scales.size(0);
    const Tensor matrix = at::empty({chunks * kChunk, blocks * kBlock}, rows.options());
    with_bits(layer.bits, [&](auto bits) {
      run_cuda_kernel(rows, chunks * blocks * 4,
                      cuda::DequantizeWeights<bits()>{weights, as_vec4<float>(matrix)});
    });
    return at::linear(x, matrix.narrow(0, 0, layer.k_size).narrow(1, 0, layer.outputs).t(),
                      tensors.bias);
  }

  // Holds the activations' codes, followed by their scales.
  const Tensor scratch = at::empty({count * chunks * (cuda::kQuads + 1)}, rows.options());
  float* scales = scratch.mutable_data_ptr<float>() + count * chunks * cuda::kQuads;
  quantize_rows(static_cast<cuda::Quad*>(scratch.mutable_data_ptr()), scales, nullptr);
  Tensor output = at::empty({count, layer.outputs}, rows.options());
  with_bits(layer.bits, [&]<int Bits>(std::integral_constant<int, Bits>) {
    const auto multiply = [&]<int Rows>() {
      const cuda::PackedProduct<Bits, Rows> work{
          weights, count,      as_vec4<cuda::Quad>(scratch),
          scales,  layer.bias, output.mutable_data_ptr<float>()};
      run_cuda_kernel(rows, work.blocks(), work);
    };
    if (count == 1) return multiply.template operator()<1>();
    count <= 4 ? multiply.template operator()<4>() : multiply.template operator()<8>();
  });
  return output;
}

}  // namespace

Tensor linear_on_device(const Layer& layer, const LayerTensors& tensors, const Tensor& rows) {
  if (implementation_for(rows) == Implementation::cuda) {
    return activate_in_place(linear_with_cuda_kernels(layer, tensors, rows), layer.activation);
  }
  const int64_t group = std::min(layer.activation_group.value_or(layer.k_size), layer.k_size);
  const Tensor padded = at::constant_pad_nd(rows, {0, (group - layer.k_size % group) % group});
  const Tensor x =
      fake_quantize(padded.unflatten(1, {-1, group}), {2}).flatten(1).narrow(1, 0, layer.k_size);
  return activate_in_place(
      at::linear(x, dequantize_weights(layer, tensors, 1, false), tensors.bias), layer.activation);
}

Tensor conv2d_on_device(const Layer& layer, const LayerTensors& tensors, const Conv2d::Problem& p,
                        const Tensor& input) {
  const int64_t inputs = p.channels / p.groups;
  const int64_t scale_channels = channels_per_scale(layer, inputs);
  const Tensor x = p.depthwise ? fake_quantize(input, {2, 3})
                   : scale_channels == 0
                       ? fake_quantize(input, {1, 2, 3})
                       : fake_quantize(input.unflatten(1, {-1, scale_channels}), {2}).flatten(1, 2);
  const Tensor weight = dequantize_weights(layer, tensors, p.groups, p.depthwise)
                            .reshape({-1, p.height.kernel, p.width.kernel, inputs})
                            .permute({0, 3, 1, 2});
  // allow_tf32 is off, since cuDNN would otherwise round both operands again.
  return activate_in_place(
      at::_convolution(x, weight, tensors.bias, {p.height.stride, p.width.stride},
                       {p.height.padding, p.width.padding}, {p.height.dilation, p.width.dilation},
                       /*transposed=*/false, {0, 0}, p.groups,
                       /*benchmark=*/false, /*deterministic=*/false, /*cudnn_enabled=*/true,
                       /*allow_tf32=*/false),
      layer.activation);
}

}  // namespace jitney::quantized
