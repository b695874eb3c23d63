"""Adapts a node from opset 18, for which lowerings are written, to another opset and to the dtypes
for which ONNX Runtime has kernels."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import onnx
import torch

from jitney.errors import LoadError
from jitney.export.graph.dtypes import type_text
from jitney.export.graph.runtime import import_onnxruntime
from jitney.export.graph.value import Value
from jitney.export.signals import Unsupported

WRITTEN_FOR = 18
OLDEST, NEWEST = 14, 23

Inputs = list[Value | None]

# Operators that accept every element type.
_MOVES = {
    *("Cast", "Concat", "ConcatFromSequence", "Expand", "Flatten", "Gather", "GatherElements"),
    *("GatherND", "Identity", "Reshape", "ScatterND", "SequenceAt", "SequenceConstruct"),
    *("SequenceErase", "SequenceInsert", "Shape", "Size", "Slice", "Split", "Squeeze"),
    *("Transpose", "Unsqueeze", "ConstantOfShape", "And", "Or", "Xor", "Not", "BitShift"),
    *("SplitToSequence", "QuantizeLinear", "DequantizeLinear", "MatMulInteger"),
}
# The dtypes to compute in, in order of preference. Kernels for the narrow types come and go between
# releases of ONNX Runtime, so they are never used.
_WIDER = {
    torch.bool: (torch.int32, torch.int64, torch.float32),
    torch.uint8: (torch.int32, torch.int64, torch.float32),
    torch.int8: (torch.int32, torch.int64, torch.float32),
    torch.int16: (torch.int32, torch.int64, torch.float32),
    torch.uint16: (torch.int32, torch.int64, torch.float32),
    torch.bfloat16: (torch.float32,),
    torch.int32: (torch.int32, torch.int64, torch.float64, torch.float32),
    torch.int64: (torch.int64, torch.float64, torch.float32),
    # If float32 loses too much precision, the export's check fails.
    torch.float64: (torch.float64, torch.float32),
}


@functools.cache
def schema_of(op: str, opset: int) -> onnx.defs.OpSchema:
    try:
        return onnx.defs.get_schema(op, opset)
    except onnx.defs.SchemaError:
        raise Unsupported(f"opset {opset} has no {op}") from None


def type_variable(formals: Sequence[Any], index: int) -> str:
    return str(formals[min(index, len(formals) - 1)].type_str)


@functools.cache
def _kernels(opset: int) -> dict[str, dict[str, set[str]]]:
    table: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    try:
        kernels = import_onnxruntime().capi._pybind_state.get_all_opkernel_def()
    except LoadError:  # torch.onnx.export needs no runtime.
        return table
    for kernel in kernels:
        first, last = kernel.version_range
        if not kernel.domain and kernel.provider.startswith("CPU") and first <= opset <= last:
            for variable, types in kernel.type_constraints.items():
                table[kernel.op_name][variable].update(types)
    return table


@functools.cache
def working_dtype(op: str, opset: int, variable: str, dtype: torch.dtype) -> torch.dtype:
    """The dtype in which ``op`` can compute for inputs of ``dtype``."""
    if op in _MOVES or dtype not in _WIDER or variable not in ("T", "T1"):
        return dtype
    allowed = _kernels(opset).get(op, {}).get(variable, set())
    return next((wide for wide in _WIDER[dtype] if type_text(wide) in allowed), dtype)


def fit(op: str, inputs: Inputs, attributes: dict[str, Any], opset: int) -> None:
    """Rewrites a node's ``inputs`` and ``attributes``, in place, from opset 18 to ``opset``."""
    if opset < 18 and op.startswith("Reduce") and op != "ReduceSum" and len(inputs) > 1:
        axes = inputs.pop()
        if axes is None or axes.constant is None:
            raise Unsupported(f"{op} needs constant axes before opset 18")
        attributes["axes"] = axes.constant.reshape(-1).tolist()
    if opset < 18 and op == "Split":
        attributes.pop("num_outputs", None)
    if opset >= 20 and op == "GridSample" and "mode" in attributes:
        attributes["mode"] = attributes["mode"].removeprefix("bi")
    if opset >= 20 and op == "DFT" and inputs[0] is not None:
        inputs += [None] * (2 - len(inputs))
        inputs.append(inputs[0].g.constant(attributes.pop("axis", 1)))
    if opset < 18 and attributes.get("reduction") in ("min", "max"):
        raise Unsupported(f"{op} has no such reduction before opset 18")
    schema = schema_of(op, opset)
    unknown = [name for name in attributes if name not in schema.attributes]
    if unknown or len(inputs) > schema.max_input:
        raise Unsupported(f"opset {opset}'s {op} has no {', '.join(unknown) or 'such input'}")
