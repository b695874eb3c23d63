#include "ops/torch/quantized/device.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_convolution.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/silu.h>

#include "ops/kernels/cuda/packed.h"
#include "ops/torch/route.h"

namespace jitney::quantized {
namespace {

using at::Tensor;

// With more, reading the weights for each row takes longer than unpacking them once.
constexpr int64_t kFewRows = 128;

// [tiles, quads, bytes of a line]
Tensor codes_in(const Tensor& tiles, int bits) {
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

// [groups * outputs, depth]
Tensor unpack(const Layer& layer, const Tensors& tensors, int64_t groups, bool depthwise) {
  const Tensor codes = codes_in(tensors.tiles, layer.bits);
  if (depthwise) {
    return codes.flatten().narrow(0, 0, layer.depth * groups).view({-1, groups}).t() *
           tensors.scales.flatten().narrow(0, 0, groups).unsqueeze(1);
  }
  const auto rows_of = [&](const Tensor& blocks) {
    return blocks.reshape({groups, -1, blocks.size(2)}).narrow(1, 0, layer.outputs).flatten(0, 1);
  };
  const int64_t blocks = tensors.scales.size(0);
  const Tensor matrix = rows_of(codes.view({blocks, -1, kBlock, 4}).transpose(1, 2).flatten(2));
  Tensor scales = rows_of(tensors.scales.transpose(1, 2));
  if (scales.size(1) > 1) {
    scales = scales.repeat_interleave(*layer.group_size, 1).narrow(1, 0, layer.depth);
  }
  return matrix.narrow(1, 0, layer.depth) * scales;
}

// The values that the codes stand for, with one scale along `axes`.
Tensor rounded(const Tensor& x, at::IntArrayRef axes) {
  const Tensor largest = x.abs().amax(axes, /*keepdim=*/true);
  const Tensor inverse = largest.new_full({}, 127) / largest.clamp_min(0x1p-120);
  return ((x * inverse).round() * (largest / 127)).where(largest.isfinite(), NAN);
}

template <int Bits = 2, class F>
void with_bits(int bits, const F& body) {
  if (bits == Bits) return body(std::integral_constant<int, Bits>{});
  if constexpr (Bits < 8) with_bits<Bits + 1>(bits, body);
}

Tensor aligned(const Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0 ? tensor : tensor.clone();
}

template <class T>
cuda::Four<T>* fours(const Tensor& tensor) {
  return static_cast<cuda::Four<T>*>(tensor.mutable_data_ptr());
}

Tensor linear_in_cuda(const Layer& layer, const Tensors& tensors, const Tensor& rows) {
  const int64_t count = rows.size(0);
  const int64_t chunks = ceil_div(layer.depth, kChunk);
  const Tensor tiles = aligned(tensors.tiles);
  const Tensor weight_scales = aligned(tensors.scales);
  const cuda::PackedWeights weights{
      layer.outputs,
      layer.depth,
      weight_scales.size(1),
      static_cast<uint32_t>(layer.group_size ? *layer.group_size / kChunk : chunks),
      static_cast<const cuda::Four<cuda::Quad>*>(tiles.const_data_ptr()),
      static_cast<const cuda::Four<float>*>(weight_scales.const_data_ptr())};
  const auto round = [&](cuda::Quad* codes, float* scales, float* values) {
    const cuda::RoundRows work{layer.depth,
                               layer.activation_group.value_or(chunks * kChunk),
                               rows.const_data_ptr<float>(),
                               codes,
                               scales,
                               values};
    run_cuda_kernel(rows, count * work.blocks_in_row(), work);
  };

  if (count > kFewRows) {
    const Tensor x = at::empty(rows.sizes(), rows.options());
    round(nullptr, nullptr, x.mutable_data_ptr<float>());
    const int64_t blocks = weight_scales.size(0);
    const Tensor matrix = at::empty({chunks * kChunk, blocks * kBlock}, rows.options());
    with_bits(layer.bits, [&](auto bits) {
      run_cuda_kernel(rows, chunks * blocks * 4,
                      cuda::Unpack<bits()>{weights, fours<float>(matrix)});
    });
    return at::linear(x, matrix.narrow(0, 0, layer.depth).narrow(1, 0, layer.outputs).t(),
                      tensors.bias);
  }

  // The codes, and after them their scales.
  const Tensor scratch = at::empty({count * chunks * (cuda::kQuads + 1)}, rows.options());
  float* scales = scratch.mutable_data_ptr<float>() + count * chunks * cuda::kQuads;
  round(static_cast<cuda::Quad*>(scratch.mutable_data_ptr()), scales, nullptr);
  Tensor output = at::empty({count, layer.outputs}, rows.options());
  with_bits(layer.bits, [&]<int Bits>(std::integral_constant<int, Bits>) {
    const auto multiply = [&]<int Rows>() {
      const cuda::PackedProduct<Bits, Rows> work{
          weights, count,      fours<cuda::Quad>(scratch),
          scales,  layer.bias, output.mutable_data_ptr<float>()};
      run_cuda_kernel(rows, work.blocks(), work);
    };
    if (count == 1) return multiply.template operator()<1>();
    count <= 4 ? multiply.template operator()<4>() : multiply.template operator()<8>();
  });
  return output;
}

}  // namespace

Tensor activated(Activation activation, Tensor y) {
  switch (activation) {
    case Activation::relu:
      return y.relu_();
    case Activation::relu6:
      return y.clamp_(0, 6);
    case Activation::gelu:
      return at::gelu_(y);
    case Activation::gelu_tanh:
      return at::gelu_(y, "tanh");
    case Activation::silu:
      return at::silu_(y);
    default:
      return y;
  }
}

Tensor linear_on_device(const Layer& layer, const Tensors& tensors, const Tensor& rows) {
  if (route_for(rows) == Route::cuda) {
    return activated(layer.activation, linear_in_cuda(layer, tensors, rows));
  }
  const int64_t group = std::min(layer.activation_group.value_or(layer.depth), layer.depth);
  const Tensor whole = at::constant_pad_nd(rows, {0, (group - layer.depth % group) % group});
  const Tensor x =
      rounded(whole.unflatten(1, {-1, group}), {2}).flatten(1).narrow(1, 0, layer.depth);
  return activated(layer.activation, at::linear(x, unpack(layer, tensors, 1, false), tensors.bias));
}

Tensor conv2d_on_device(const Layer& layer, const Tensors& tensors, const Conv2d::Problem& p,
                        const Tensor& input) {
  const int64_t inputs = p.channels / p.groups;
  const int64_t run = channels_per_scale(layer, inputs);
  const Tensor x = p.depthwise ? rounded(input, {2, 3})
                   : run == 0  ? rounded(input, {1, 2, 3})
                               : rounded(input.unflatten(1, {-1, run}), {2}).flatten(1, 2);
  const Tensor weight = unpack(layer, tensors, p.groups, p.depthwise)
                            .reshape({-1, p.y.kernel, p.x.kernel, inputs})
                            .permute({0, 3, 1, 2});
  // cuDNN would otherwise take TF32, and round both operands again.
  return activated(
      layer.activation,
      at::_convolution(x, weight, tensors.bias, {p.y.stride, p.x.stride},
                       {p.y.padding, p.x.padding}, {p.y.dilation, p.x.dilation},
                       /*transposed=*/false, {0, 0}, p.groups,
                       /*benchmark=*/false, /*deterministic=*/false, /*cudnn_enabled=*/true,
                       /*allow_tf32=*/false));
}

}  // namespace jitney::quantized
