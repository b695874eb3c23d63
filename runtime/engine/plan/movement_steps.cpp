// Sources, views, copies and other steps that are bound by memory.
#include <cstring>

#include "runtime/engine/plan/steps.h"

namespace jitney::engine {
namespace {

// The order of the operand that covers most of the result: following it avoids a transposition.
// Among equals, one that is not contiguous wins, since a layer chose its layout.
Dims preferred_order(std::span<const View> operands, int rank) {
  Dims order = Dims::axes(rank);
  std::pair<int64_t, bool> best{0, false};
  for (const View& view : operands) {
    if (view.rank() != rank) continue;
    int64_t elements = 1;
    for (int axis = 0; axis < rank; ++axis)
      elements *= view.strides[axis] == 0 ? 1 : view.sizes[axis];
    const std::pair score{elements, view.order() != Dims::axes(rank)};
    if (score > best) best = score, order = view.order();
  }
  return order;
}

// The order for a reshaped copy of a view in which the view's contiguous runs stay whole, if they
// are long and one of the new axes ends with them. The copy is then not a transposition.
Dims order_keeping_runs(const View& view, const Dims& sizes) {
  int64_t inner = 0;
  while (inner < view.rank() && (view.sizes[inner] < 16 || view.strides[inner] != 1)) ++inner;
  for (int axis = 0; axis < sizes.size() && inner < view.rank(); ++axis) {
    if (sizes.from(axis + 1).product() == view.sizes.from(inner + 1).product()) {
      return order_with_last(sizes.size(), axis);
    }
  }
  return Dims::axes(sizes.size());
}

std::vector<View> input_views(const Planner& planner, const Node& node) {
  std::vector<View> views;
  views.reserve(node.inputs.size());
  for (size_t i = 0; i < node.inputs.size(); ++i) views.push_back(planner.input(node, i));
  return views;
}

// Calls visit(offset in `first`, offset in `second`) for each element of two views of the same
// sizes, in order, while that returns true.
template <class F>
bool visit_offsets(const View& first, const View& second, const F& visit, int axis = 0,
                   int64_t in_first = 0, int64_t in_second = 0) {
  if (axis == first.rank()) return visit(in_first, in_second);
  const bool is_last = axis + 1 == first.rank();
  for (int64_t i = 0; i < first.sizes[axis]; ++i) {
    const int64_t a = in_first + i * first.strides[axis];
    const int64_t b = in_second + i * second.strides[axis];
    if (!(is_last ? visit(a, b) : visit_offsets(first, second, visit, axis + 1, a, b)))
      return false;
  }
  return true;
}

View plan_elementwise(Planner& planner, const Node& node,
                      std::span<const kernels::Elementwise::Instruction> instructions) {
  const std::vector<View> inputs = input_views(planner, node);
  const View result =
      place_result(planner, node, preferred_order(inputs, node.rank()), Writes::anywhere);
  planner.emit_elementwise("elementwise", result, inputs, instructions);
  return result;
}

}  // namespace

View plan_step(Planner& planner, Node& node, op::Input& input) {
  return planner.external_input(input.index, node.sizes, input.strides, node.dtype);
}

View plan_step(Planner& planner, Node& /*node*/, op::Literal& literal) {
  return planner.constant(literal.constant);
}

View plan_step(Planner& planner, Node& /*node*/, op::Scalar& scalar) {
  return planner.scalar(scalar.value);
}

View plan_step(Planner& planner, Node& node, op::Reshape& /*reshape*/) {
  const View input = planner.input(node, 0);
  if (!node.inputs[0]->is<op::Permute>() || input.reshaped(node.sizes)) {
    return planner.reshape(input, node.sizes);
  }
  const View result =
      planner.allocate(node.sizes, order_keeping_runs(input, node.sizes), input.dtype);
  const std::optional<View> target = result.reshaped(input.sizes);
  if (!target) return planner.reshape(input, node.sizes);
  planner.emit_copy(input, *target);
  return result;
}

View plan_step(Planner& planner, Node& node, op::Expand& /*expand*/) {
  return planner.input(node, 0).expanded(node.sizes);
}

View plan_step(Planner& planner, Node& node, op::Permute& permute) {
  return planner.input(node, 0).permuted(permute.order);
}

View plan_step(Planner& planner, Node& node, op::Slice& slice) {
  return planner.input(node, 0).sliced(slice.axis, slice.start, node.sizes[slice.axis], slice.step);
}

View plan_step(Planner& planner, Node& node, op::Convert& /*convert*/) {
  View source = planner.input(node, 0);
  for (int axis = 0; axis < source.rank(); ++axis) {
    if (source.strides[axis] == 0) source.sizes[axis] = 1;  // An expanded mask stays expanded.
  }
  const View result = planner.allocate(source.sizes, source.order(), storage_of(node.dtype));
  planner.emit_elementwise("convert", result, {&source, 1}, {});
  return result.expanded(node.sizes);
}

View plan_step(Planner& planner, Node& node, op::Concat& concat) {
  const std::vector<View> parts = input_views(planner, node);
  View result = planner.view_of(node);  // A part that is computed in its place has defined it.
  if (result.buffer < 0)
    result = place_result(planner, node, preferred_order(parts, node.rank()), Writes::anywhere);
  int64_t start = 0;
  for (const View& part : parts) {
    const int64_t length = part.sizes[concat.axis];
    const View place = result.sliced(concat.axis, start, length);
    if (part != place) planner.emit_elementwise("concat", place, {&part, 1}, {});
    start += length;
  }
  return result;
}

View plan_step(Planner& planner, Node& node, op::Pad& pad) {
  const View input = planner.input(node, 0);
  const View interior =
      planner.allocate_padded(input.sizes, pad.before, node.sizes, input.order(), pad.value);
  planner.emit_copy(input, interior);
  return {interior.buffer, 0, node.sizes, interior.strides};
}

View plan_step(Planner& planner, Node& node, op::Embedding& /*embedding*/) {
  const View table = planner.with_unit_stride(planner.input(node, 0), 1);
  const View indices = planner.input(node, 1);
  const View result = planner.allocate(node.sizes);
  planner.emit("embedding", {result, table, indices}, {}, [table, indices](const StepCall& call) {
    float* to = call.operands[0];
    const int64_t width = table.sizes[1];
    return visit_offsets(indices, indices, [&](int64_t at, int64_t /*same*/) {
      const int64_t row = call.operand<const int64_t>(2)[at];
      if (row < 0 || row >= table.sizes[0]) return false;
      std::memcpy(to, call.operands[1] + row * table.strides[0], width * sizeof(float));
      to += width;
      return true;
    });
  });
  return result;
}

View plan_step(Planner& planner, Node& node, op::Gather& gather) {
  const View source = planner.input(node, 0);
  const View indices = planner.input(node, 1);
  const View result = planner.allocate_result(node, Dims::axes(node.rank()));
  const View starts = indices.with_strides(source.strides.with(gather.axis, 0));
  planner.emit("gather", {result, source, indices}, {},
               [indices, starts, dtype = source.dtype, length = source.sizes[gather.axis],
                stride = source.strides[gather.axis]](const StepCall& call) {
                 return with_element_type(dtype, [&]<class T>(T) {
                   T* to = call.operand<T>(0);
                   return visit_offsets(indices, starts, [&](int64_t at, int64_t start) {
                     const int64_t index = call.operand<const int64_t>(2)[at];
                     if (index < 0 || index >= length) return false;
                     *to++ = call.operand<const T>(1)[start + index * stride];
                     return true;
                   });
                 });
               });
  return result;
}

View plan_step(Planner& planner, Node& node, op::Flip& flip) {
  View source = planner.input(node, 0);
  const View result = place_result(planner, node, source.order(), Writes::anywhere);
  for (const int64_t axis : flip.axes) {
    source = source.sliced(axis, source.sizes[axis] - 1, source.sizes[axis], -1);
  }
  planner.emit_typed("flip", result, {&source, 1}, {});
  return result;
}

View plan_step(Planner& planner, Node& node, op::Elementwise& elementwise) {
  return plan_elementwise(planner, node, elementwise.instructions);
}

View plan_step(Planner& planner, Node& node, op::TypedElementwise& elementwise) {
  return plan_elementwise(planner, node, {&elementwise.instruction, 1});
}

View plan_step(Planner& planner, Node& node, op::Routine& routine) {
  View operands[3];
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    operands[i + 1] = planner.as_contiguous(planner.input(node, i));
  }
  operands[0] = planner.allocate_result(node, Dims::axes(node.rank()));
  planner.emit("routine", operands, {}, [run = std::move(routine.run)](const StepCall& call) {
    return run(call.operands[1], call.operands[2], call.operands[0]);
  });
  return operands[0];
}

View plan_step(Planner& planner, Node& node, op::Resample& resample) {
  using Kernel = kernels::Resample;
  const View input = planner.with_unit_stride(planner.input(node, 0), 1);
  const View result = place_result(planner, node, channels_last(node.rank()), Writes::rows);
  Kernel::Problem problem{};
  problem.mode = resample.mode;
  problem.batch = node.sizes[0], problem.channels = node.sizes[1];
  problem.input_strides = image_strides(input), problem.output_strides = image_strides(result);
  planner.emit(
      "resample", {result, input}, {},
      [problem, dtype = node.dtype, axes = std::move(resample.axes)](const StepCall& call) {
        const auto axis = [&](int i) {
          return Kernel::Axis{std::ssize(axes[i].windows), axes[i].windows.data(),
                              axes[i].taps.data()};
        };
        Kernel::Problem p = problem;
        p.depth = axis(0), p.height = axis(1), p.width = axis(2);
        if (dtype == DType::uint8) {
          return call.run<int8::MaxPool>(p, call.operand<const uint8_t>(1),
                                         call.operand<uint8_t>(0));
        }
        p.output = call.operands[0], p.input = call.operands[1];
        return call.run<Kernel>(p);
      });
  return result;
}

}  // namespace jitney::engine
