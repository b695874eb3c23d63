// The steps that compute each operation. Each function returns where the node's result lies, and
// may move from the operation.
#pragma once

#include "runtime/engine/plan/packing.h"
#include "runtime/engine/plan/planner.h"

namespace jitney::engine {

// movement_steps.cpp
View plan_step(Planner&, Node&, op::Input&);
View plan_step(Planner&, Node&, op::Literal&);
View plan_step(Planner&, Node&, op::Scalar&);
View plan_step(Planner&, Node&, op::Reshape&);
View plan_step(Planner&, Node&, op::Expand&);
View plan_step(Planner&, Node&, op::Permute&);
View plan_step(Planner&, Node&, op::Slice&);
View plan_step(Planner&, Node&, op::Convert&);
View plan_step(Planner&, Node&, op::Concat&);
View plan_step(Planner&, Node&, op::Pad&);
View plan_step(Planner&, Node&, op::Embedding&);
View plan_step(Planner&, Node&, op::Gather&);
View plan_step(Planner&, Node&, op::Flip&);
View plan_step(Planner&, Node&, op::Elementwise&);
View plan_step(Planner&, Node&, op::TypedElementwise&);
View plan_step(Planner&, Node&, op::Resample&);
View plan_step(Planner&, Node&, op::Routine&);

// product_steps.cpp
View plan_step(Planner&, Node&, op::Linear&);
View plan_step(Planner&, Node&, op::Matmul&);
View plan_step(Planner&, Node&, op::Attention&);
View plan_step(Planner&, Node&, op::Recurrence&);

// convolution_steps.cpp
View plan_step(Planner&, Node&, op::Convolution&);
// The interior of a new padded image, if the convolution reads its input from one.
std::optional<View> allocate_padded_input(Planner&, const Node&, const op::Convolution&);

// placement.cpp
// What a kernel can write to: only dense memory, rows with gaps between them, or any strides.
enum class Writes : uint8_t { dense, rows, anywhere };
// Memory for a node's result, with its axes in `order` if that is up to the node. To save a copy,
// it may be a part of the concatenation that uses the node, or of a convolution's padded image.
View place_result(Planner&, const Node&, const Dims& order, Writes writes);

// reduction_steps.cpp
View plan_step(Planner&, Node&, op::Reduce&);
View plan_step(Planner&, Node&, op::ExactReduce&);
View plan_step(Planner&, Node&, op::Normalize&);
View plan_step(Planner&, Node&, op::GroupMoments&);

// own_operator_steps.cpp
View plan_step(Planner&, Node&, op::QuantizedLinear&);
View plan_step(Planner&, Node&, op::QuantizedConvolution&);
View plan_step(Planner&, Node&, op::Lltm&);
View plan_step(Planner&, Node&, op::Warp&);

// int8_steps.cpp
View plan_step(Planner&, Node&, op::Requantize&);
View plan_step(Planner&, Node&, op::Int8Convolution&);
View plan_step(Planner&, Node&, op::Int8Mean&);

inline Dims channels_last(int rank) { return order_with_last(rank, 1); }

// The residual of a convolution's epilogue, or an absent view.
inline View channels_last_residual(Planner& planner, const Node& node) {
  if (node.inputs.size() < 2) return {};
  return planner.as_dense(planner.input(node, 1), channels_last(node.rank()));
}

// Of a view of [batch, channels, ...] with one to three spatial axes.
inline ImageStrides image_strides(const View& view) {
  const Dims spatial = Dims::filled(5 - view.rank(), 0) + view.strides.from(2);
  return {view.strides[0], spatial[0], spatial[1], spatial[2]};
}

inline const float* data_or_null(const std::vector<float>& values) {
  return values.empty() ? nullptr : values.data();
}

inline kernels::Epilogue kernel_epilogue(const op::Epilogue& epilogue, const float* residual) {
  return {data_or_null(epilogue.scale), data_or_null(epilogue.bias), residual, epilogue.activation};
}

// A copy in bfloat16, as a view of floats that each hold two values of the last axis of `order`.
View narrowed_to_bfloat16(Planner& planner, const View& view, const Dims& order);

// Emits a Gemm. It sets the problem's taps, pointers and epilogue.
void emit_gemm(Planner& planner, const char* kernel, const View& result, const View& input,
               const View& residual, kernels::Gemm::Problem problem, std::vector<int64_t> taps,
               std::shared_ptr<const PackedWeights> weights, op::Epilogue epilogue);

}  // namespace jitney::engine
