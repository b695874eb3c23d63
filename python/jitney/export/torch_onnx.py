"""Offers the lowerings of jitney's operators to ``torch.onnx.export``."""

import functools
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import onnxscript.evaluator
import torch

from jitney.export.graph.builder import Builder
from jitney.export.graph.dtypes import FROM_ONNX
from jitney.export.graph.opsets import WRITTEN_FOR
from jitney.export.graph.serializing import Serializer
from jitney.export.graph.value import Value
from jitney.export.lowerings import registry

_NAMES = ("warp_perspective", "lltm", "lltm_sequence", "quantized_linear", "quantized_conv2d")


def translation_table() -> dict[Any, Callable[..., Any]]:
    """For the argument ``custom_translation_table``."""
    return {getattr(torch.ops.jitney, name).default: _translation(name) for name in _NAMES}


@functools.cache
def _translation(name: str) -> Callable[..., Any]:
    def translate(*args: Any, **kwargs: Any) -> Any:
        recorder: Any = onnxscript.evaluator.default()
        g = Builder(max(recorder.opset.version, WRITTEN_FOR))
        sources = {}

        def inward(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return list(map(inward, value))
            if not isinstance(value, ir.Value):
                return value
            if value.dtype is None or value.shape is None:  # A size.
                value.dtype, value.shape = ir.DataType.INT64, ir.Shape([1])
            dims = [dim if isinstance(dim, int) else None for dim in value.shape]
            g.main.inputs.append(g.variable(FROM_ONNX[value.dtype or 0], dims))
            sources[g.main.inputs[-1].name] = value
            return g.main.inputs[-1]

        keywords = {key: inward(value) for key, value in kwargs.items()}
        graph, several = _lowered(g, name, inward(args), keywords)
        for value in graph.inputs:
            value.replace_all_uses_with(sources[value.name or ""])
        nodes, outputs = list(graph), tuple(graph.outputs)
        graph.outputs.clear()
        graph.remove(nodes)
        for node in nodes:
            _forget_names(node)
        recorder.nodes += nodes
        return outputs if several else outputs[0]

    translate.__name__ = name
    return translate


def _lowered(
    g: Builder, name: str, args: list[Any], kwargs: dict[str, Any]
) -> tuple[ir.Graph, bool]:
    """With its constants as nodes."""
    lowering = registry.find(f"jitney::{name}", "")[-1]
    assert isinstance(lowering, registry.Lowering)
    if name == "warp_perspective" and len(args) > 2 and args[2] is not None:
        args[2] = [g.reshape(size, []) if isinstance(size, Value) else size for size in args[2]]
    result = lowering(g, args, kwargs)
    results = result if isinstance(result, tuple) else (result,)
    model = Serializer(g, {f"output{i}": value for i, value in enumerate(results)}).model()
    graph = ir.from_proto(model).graph
    for value in list(graph.initializers.values()):
        constant = ir.node("Constant", [], {"value": value.const_value})
        graph.insert_before(graph.node(0), constant)
        value.replace_all_uses_with(constant.outputs[0])
    return graph, isinstance(result, tuple)


def _forget_names(node: ir.Node) -> None:
    """They are unique only within one lowering."""
    node.name = None
    for value in node.outputs:
        value.name = f"jitney_{id(value):x}"
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            for value in attribute.as_graph().inputs:
                value.name = f"jitney_{id(value):x}"
            for inner in attribute.as_graph():
                _forget_names(inner)
