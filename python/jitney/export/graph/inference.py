"""Shape inference: ONNX's own, extended to the sizes that it loses when shapes are computed in the
graph."""

from collections.abc import Sequence
from typing import Any

import onnx
import torch

from jitney.export.graph import sizes
from jitney.export.graph.dtypes import FROM_ONNX, tensor_proto, to_onnx
from jitney.export.graph.nodes import attribute_proto
from jitney.export.graph.opsets import Inputs, schema_of
from jitney.export.graph.sizes import Dim
from jitney.export.graph.value import Value
from jitney.export.signals import Unsupported

Shape = tuple[Dim, ...] | None

MAX_ENTRIES = 16


def type_proto(value: Value, dims: Sequence[int | str | None] | None) -> onnx.TypeProto:
    tensor = onnx.helper.make_tensor_type_proto(to_onnx(value.dtype), dims)
    return onnx.helper.make_sequence_type_proto(tensor) if value.sequence else tensor


def infer(
    op: str, inputs: Inputs, attributes: dict[str, Any], count: int, opset: int
) -> list[tuple[torch.dtype, Shape, bool]]:
    """The dtype and shape of each output, and whether it is a sequence."""
    known: dict[str, Dim] = {}
    types, data = {}, {}
    for index, value in enumerate(inputs):
        if value is None:
            continue
        shape = None if value.shape is None else sizes.name_unknowns(value.shape)
        known |= {str(dim): dim for dim in shape or ()}
        dims = (
            None if shape is None else [dim if isinstance(dim, int) else str(dim) for dim in shape]
        )
        types[f"i{index}"] = type_proto(value, None if value.sequence else dims)
        if value.constant is not None and value.constant.numel() <= MAX_ENTRIES:
            data[f"i{index}"] = tensor_proto(f"i{index}", value.constant)
    node = onnx.NodeProto(
        op_type=op,
        input=["" if value is None else f"i{index}" for index, value in enumerate(inputs)],
        output=[f"o{index}" for index in range(count)],
        attribute=[attribute_proto(*item) for item in attributes.items()],
    )
    try:
        found = onnx.shape_inference.infer_node_outputs(schema_of(op, opset), node, types, data)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise Unsupported(f"{op}: {str(error).splitlines()[0]}") from None

    results = []
    for name in node.output:
        kind = found.get(name, onnx.TypeProto())
        sequence = kind.HasField("sequence_type")
        tensor = (kind.sequence_type.elem_type if sequence else kind).tensor_type
        if tensor.elem_type not in FROM_ONNX:
            raise Unsupported(f"{op} gives a type that is not known")
        proven: Shape = tuple(
            dim.dim_value if dim.HasField("dim_value") else known.get(dim.dim_param)
            for dim in tensor.shape.dim
        )
        proven = _refine(op, inputs, attributes, proven if tensor.HasField("shape") else None)
        results.append((FROM_ONNX[tensor.elem_type], proven, sequence))
    return results


def _refine(op: str, inputs: Inputs, attributes: dict[str, Any], shape: Shape) -> Shape:
    first = inputs[0] if inputs else None
    target = inputs[-1].entries if inputs and inputs[-1] is not None else None
    if first is None or (first.shape is None and op != "Reshape"):
        return shape
    if op == "ConstantOfShape" and target is not None:
        return target
    if op == "Reshape" and target is not None:
        return _reshaped(first.shape, target, bool(attributes.get("allowzero")))
    if op == "Expand" and target is not None:
        return broadcast(first.dims, target)
    if op == "Range" and first.entries == (0,) and target == (1,) and inputs[1] is not None:
        limit = inputs[1].entries
        return limit if limit is not None and isinstance(limit[0], sizes.Size) else shape
    if op == "Slice" and len(inputs) > 3 and inputs[3] is not None and inputs[3].entries:
        axes = {axis % first.rank for axis in inputs[3].entries if isinstance(axis, int)}
        cut = shape or (None,) * first.rank
        if len(axes) == len(inputs[3].entries):
            return tuple(cut[i] if i in axes else dim for i, dim in enumerate(first.dims))
    if op in ("Resize", "Pad", "Tile", "Slice") and shape is None:
        shape = (None,) * first.rank
    if op == "Resize" and len(inputs) == 4 and target is not None and "axes" not in attributes:
        return target
    if op == "Resize" and shape and inputs[2] is not None and inputs[2].constant is not None:
        kept = (inputs[2].constant == 1).tolist()
        if len(kept) == first.rank:
            return tuple(
                a if same else b for a, b, same in zip(first.dims, shape, kept, strict=True)
            )
    if op == "Pad" and shape and inputs[1] is not None and len(inputs) < 4:
        pads = inputs[1].entries or (None,) * (2 * first.rank)
        return tuple(
            dim if pads[i] == pads[i + first.rank] == 0 else shape[i]
            for i, dim in enumerate(first.dims)
        )
    return shape


def _reshaped(source: Shape, target: tuple[Dim, ...], allow_zero: bool) -> Shape:
    dims = list(target)
    for axis, dim in enumerate(target):
        if dim == 0 and not allow_zero:
            dims[axis] = source[axis] if source and axis < len(source) else None
    if -1 in dims:
        rest = sizes.product(dim for dim in dims if dim != -1)
        dims[dims.index(-1)] = (
            None if source is None else sizes.quotient(sizes.product(source), rest)
        )
    return tuple(dims)


def broadcast(first: tuple[Dim, ...], second: tuple[Dim, ...]) -> tuple[Dim, ...]:
    rank = max(len(first), len(second))
    pairs = zip(*((1,) * (rank - len(shape)) + shape for shape in (first, second)), strict=True)

    def pick(a: Dim, b: Dim) -> Dim:
        if a == 1 or (isinstance(b, int) and b != 1):
            return b
        return a if b in (1, a) or isinstance(a, int) else None

    return tuple(pick(a, b) for a, b in pairs)


def entries_of(op: str, inputs: Inputs, attributes: dict[str, Any]) -> Shape:
    """What is proven of the output's elements, if the output is a short vector of integers."""
    values = [value for value in inputs if value is not None]
    if op == "Shape" and values[0].shape is not None:
        return values[0].shape[attributes.get("start") : attributes.get("end")]
    if op == "Size" and values[0].shape is not None:
        return (sizes.product(values[0].shape),)
    lists = [
        (None,) if value.entries is None and value.shape in ((), (1,)) else value.entries
        for value in values
    ]
    if not values or values[0].dtype != torch.int64 or lists[0] is None:
        return None
    if op in ("Squeeze", "Unsqueeze", "Reshape"):
        return lists[0]
    if op == "Concat" and None not in lists:
        return tuple(entry for part in lists for entry in part or ())
    if op not in ("Gather", "Slice") or any(value.constant is None for value in values[1:]):
        return None
    numbers = [
        value.constant.reshape(-1).tolist() for value in values[1:] if value.constant is not None
    ]
    if op == "Gather":
        inside = all(-len(lists[0]) <= index < len(lists[0]) for index in numbers[0])
        return tuple(lists[0][index] for index in numbers[0]) if inside else None
    forward = len(numbers) < 4 or numbers[3] == [1]
    return lists[0][numbers[0][0] : numbers[1][0]] if forward else None
