"""jitney's LLTM operators in standard ONNX."""

import torch

from jitney.export.graph.builder import Builder
from jitney.export.graph.value import Value
from jitney.export.lowerings.linear_layers import linear
from jitney.export.lowerings.registry import lowers


def _step(g: Builder, gates: Value, c: Value) -> tuple[Value, Value]:
    input_gate, output_gate, candidate = g.ops("Split", 3, gates, axis=1, num_outputs=3)
    # ONNX Runtime has Elu only for float32.
    if gates.dtype == torch.float32:
        update = g.op("Elu", candidate)
    else:
        update = g.op("Where", candidate > 0, candidate, g.op("Exp", candidate) - 1)
    c = g.with_shape_of(c + update * g.op("Sigmoid", input_gate), c)
    return g.with_shape_of(g.op("Tanh", c) * g.op("Sigmoid", output_gate), c), c


def _widened(g: Builder, *values: Value) -> list[Value]:
    return [g.cast(x, torch.promote_types(x.dtype, torch.float32)) for x in values]


@lowers("jitney::lltm")
def lltm(
    g: Builder, input: Value, weight: Value, bias: Value, h: Value, c: Value
) -> tuple[Value, ...]:
    x, weight, bias, h, c = _widened(g, input, weight, bias, h, c)
    gates = linear(g, g.op("Concat", h, x, axis=1), weight, bias)
    return tuple(g.cast(part, input.dtype) for part in _step(g, gates, c))


@lowers("jitney::lltm_sequence")
def lltm_sequence(
    g: Builder, input: Value, weight: Value, bias: Value, h: Value, c: Value
) -> tuple[Value, ...]:
    x, weight, bias, h, c = _widened(g, input, weight, bias, h, c)
    size = g.size(weight, 0) // 3
    recurrent, forward = g.ops("Split", 2, weight, [size, g.size(weight, 1) - size], axis=1)
    # The input's contribution to every step, in one product.
    input_gates = linear(g, x, forward, bias)

    def step(index: Value, h: Value, c: Value) -> list[Value]:
        h, c = _step(g, linear(g, h, recurrent, g.op("Gather", input_gates, index)), c)
        return [h, c, h]

    h, c, outputs = g.loop(g.size(x, 0), [h, c], step)
    return tuple(g.cast(part, input.dtype) for part in (outputs, h, c))
