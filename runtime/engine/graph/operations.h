// The operations of a graph. Each is pure, has one result, and is stated on logical sizes: the
// planner chooses the layouts. Arithmetic is in float32 unless an operation says otherwise. A
// computed boolean is stored as a float32 0 or 1, so that masks fuse with that arithmetic.
#pragma once

#include <functional>
#include <variant>

#include "ops/kernels/convolution/resample.h"
#include "ops/kernels/convolution/window.h"
#include "ops/kernels/elementwise/elementwise.h"
#include "ops/kernels/int8/int8.h"
#include "ops/kernels/normalization/exact_reduce.h"
#include "ops/kernels/normalization/normalization.h"
#include "ops/kernels/quantized/kernel.h"
#include "ops/kernels/recurrent/recurrence.h"
#include "ops/kernels/warp/kernel.h"
#include "runtime/engine/graph/constant.h"

namespace jitney::engine::op {

// Sources. The first two hold elements of the node's own dtype.

struct Input {
  int index;
  Dims strides;
};
struct Literal {
  ConstantPtr constant;
};
struct Scalar {
  float value;
};

// Views of input 0, which cost nothing unless its layout forces a copy.

struct Reshape {};
struct Expand {};
struct Permute {
  Dims order;
};
struct Slice {
  int64_t axis, start, step;
};

// Copies. All but Pad and Embedding take any dtype.

// To the node's dtype. It also turns a source's bytes into a computed boolean.
struct Convert {};
struct Concat {
  int64_t axis;
};
struct Pad {
  Dims before;  // For each axis. The node's sizes tell how much follows.
  float value;
};
// The rows of input 0, a matrix, that the int64 indices in input 1 select.
struct Embedding {};
// As torch.gather. Input 1 holds the int64 indices, and has the node's sizes.
struct Gather {
  int64_t axis;
};
struct Flip {
  Dims axes;
};

// Arithmetic.

// Inputs are broadcast to the node's sizes.
struct Elementwise {
  std::vector<kernels::Elementwise::Instruction> instructions;
};

// The same for one operation on uint8, int64 or float64, as kernels::TypedElementwise describes.
struct TypedElementwise {
  kernels::Elementwise::Instruction instruction;
};

// result = activation(sum * scale + bias + residual). An empty vector leaves its term out. The
// residual is input 1, if there is one, and has the node's sizes.
struct Epilogue {
  std::vector<float> scale = {}, bias = {};
  ActivationFunction activation = {};
};

// Multiplies the last axis of input 0. The result has as many rows, in any shape.
struct Linear {
  ConstantPtr weight;
  bool outputs_first;  // Whether the weight is [outputs, inputs], or its transpose.
  Epilogue epilogue;
};

// On [batch, channels, ...] with one to three spatial axes.
struct Convolution {
  ConstantPtr weight;
  bool transposed;
  int64_t groups;
  std::array<WindowAxis, 3> axes;  // Missing leading axes have size 1.
  Epilogue epilogue;
};

// The inputs have the node's rank and its leading sizes.
struct Matmul {};

// The inputs are the query, the key, the value and an optional additive mask, each of rank 4.
struct Attention {
  float scale;
  bool causal, zeros_if_masked;
};

// On [batch, channels, ...] with one to three spatial axes. The maximum may be that of uint8.
struct Resample {
  struct Axis {
    std::vector<kernels::Resample::Window> windows = {{0, 1, 1}};
    std::vector<kernels::Resample::Tap> taps = {{0, 1}};
  };
  kernels::Resample::Mode mode;
  std::array<Axis, 3> axes = {};  // Missing leading axes keep their defaults.
};

// These reduce the axes whose size in the result is 1.
struct Reduce {
  kernels::Reduce::Mode mode;
};
// On any dtype. The modes that give a position reduce at most one axis.
struct ExactReduce {
  kernels::ExactReduce::Mode mode;
};

// Along the last axis.
struct Normalize {
  kernels::NormalizeRows::Mode mode;
  float epsilon = 0;
  std::vector<float> weight = {}, bias = {};
};

// From [batch, channels, pixels] to [2, batch, channels], as kernels::GroupMoments describes.
struct GroupMoments {
  int64_t groups;
  float epsilon;
};

// The inputs are the input's gates, the initial hidden state and an LSTM's initial cell state.
// kernels::Recurrence describes their shapes, and that of the result.
struct Recurrence {
  kernels::Recurrence::Cell cell;
  bool reverse;
  ConstantPtr weight;  // [gates * hidden, hidden]
  std::vector<float> bias;
};

// jitney's own operators, on the kernels that torch.ops.jitney calls.

struct QuantizedLinear {
  std::vector<ConstantPtr> tensors;  // What `layer` points into.
  quantized::Layer layer;
};

struct QuantizedConvolution {
  std::vector<ConstantPtr> tensors;
  quantized::Layer layer;
  quantized::Conv2d::Problem problem;  // Without its pointers.
  Epilogue epilogue;                   // Its scale and bias are empty.
};

// Between floats and codes, which are uint8. An absent quantization stands for floats. An optional
// input 1, [batch, channels, 1, 1], multiplies the values on the way.
struct Requantize {
  std::optional<int8::Quantization> from, to;
};

// On the codes [batch, channels, height, width]. The residual is codes too.
struct Int8Convolution {
  ConstantPtr tiles, scales, bias;  // In packed format 1. The bias is optional.
  int8::Filter filter;
  std::array<WindowAxis, 3> axes;  // As in Convolution.
  int8::Quantization input;
  Epilogue epilogue;  // Its scale and bias are empty.
  std::optional<int8::Quantization> residual = {}, output = {};
};

// From the codes [batch, channels, height, width] to floats [batch, channels, 1, 1].
struct Int8Mean {
  int8::Quantization input;
};

// The inputs are [steps, batch, features], the weight, the bias and the two initial states. The
// result is every step's hidden state, and then the last cell state as one more step.
struct Lltm {};

// The inputs are [batch, channels, height, width], of the node's dtype, and [batch, 3, 3] in
// float64.
struct Warp {
  warp::Mode mode;
  warp::Border border;
  double fill;
  bool inverse;
};

// A plain loop over up to two contiguous inputs. It returns false for a value out of range.
struct Routine {
  std::function<bool(const void* first, const void* second, void* result)> run;
};

using Any = std::variant<Input, Literal, Scalar, Reshape, Expand, Permute, Slice, Convert, Concat,
                         Pad, Embedding, Gather, Flip, Elementwise, TypedElementwise, Linear,
                         Convolution, Matmul, Attention, Resample, Reduce, ExactReduce, Normalize,
                         GroupMoments, Recurrence, QuantizedLinear, QuantizedConvolution,
                         Requantize, Int8Convolution, Int8Mean, Lltm, Warp, Routine>;

}  // namespace jitney::engine::op
