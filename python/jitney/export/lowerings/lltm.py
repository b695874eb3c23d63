"""jitney's LLTM operators in standard ONNX."""

import torch

from jitney.export.graph.builder import Builder
from jitney.export.graph.value import Value
from jitney.export.lowerings.layers import linear
from jitney.export.lowerings.registry import lowers


def _step(g: Builder, gates: Value, c: Value) -> tuple[Value, Value]:
    keep, show, candidate = g.ops("Split", 3, gates, axis=1, num_outputs=3)
    # ONNX Runtime has Elu for float32 alone.
    if gates.dtype == torch.float32:
        update = g.op("Elu", candidate)
    else:
        update = g.op("Where", candidate > 0, candidate, g.op("Exp", candidate) - 1)
    c = g.like(c + update * g.op("Sigmoid", keep), c)
    return g.like(g.op("Tanh", c) * g.op("Sigmoid", show), c), c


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
    driven = linear(g, x, forward, bias)  # The input's share of every step, in one product.

    def step(index: Value, h: Value, c: Value) -> list[Value]:
        h, c = _step(g, linear(g, h, recurrent, g.op("Gather", driven, index)), c)
        return [h, c, h]

    h, c, every = g.loop(g.size(x, 0), [h, c], step)
    return tuple(g.cast(part, input.dtype) for part in (every, h, c))
