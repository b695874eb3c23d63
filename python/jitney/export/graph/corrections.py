"""Replaces the ONNX nodes on which runtimes disagree with torch by nodes that agree.

ONNX does not specify what a comparison does with NaN, and ONNX Runtime computes with some integers
as doubles. The corrections apply to every lowering, whether it is jitney's, onnxscript's or a
user's.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from jitney.export.graph import inference, opsets, sizes
from jitney.export.graph.builder import Builder
from jitney.export.graph.value import Value
from jitney.export.signals import Unsupported

# A double holds the exact sum of 2**31 digits of this base.
_DIGIT = 2**22


class CorrectingBuilder(Builder):
    """A builder that applies this module's corrections. Every conversion uses one."""

    def __init__(self, opset: int, target: str = "standard", prefix: str = "") -> None:
        super().__init__(opset, target, prefix)
        #: The input of each sigmoid, by the name of its result.
        self.logits: dict[str, Value] = {}
        #: Whether a sigmoid that multiplies another tensor stays accurate near zero, which is
        #: slower.
        self.precise_gates = False
        #: Whether some such gate uses ONNX's plain Sigmoid instead.
        self.has_fast_gates = False

    def _emit(
        self, op: str, count: int, inputs: opsets.Inputs, attributes: dict[str, Any]
    ) -> list[Value]:
        request = Request(self, op, count, inputs, attributes)
        if op in ("MaxPool", "AveragePool"):
            request = replace(request, inputs=[_large_enough(request), *inputs[1:]])
        if not inputs:
            return self.uncorrected(op, count, inputs, attributes)
        floats = request.x is not None and request.x.dtype.is_floating_point
        return (_FOR_FLOATS if floats else _FOR_INTEGERS).get(op, Request.plain)(request)


@dataclass(frozen=True)
class Request:
    """A node that a lowering has asked for."""

    g: CorrectingBuilder
    op: str
    count: int
    inputs: list[Any]
    attributes: dict[str, Any]

    @property
    def x(self) -> Value:
        first: Value = self.inputs[0]
        return first

    def plain(self, x: Value | None = None) -> list[Value]:
        """Adds the uncorrected node, with ``x`` as its first input if given, and returns its
        outputs."""
        inputs = [self.x if x is None else x, *self.inputs[1:]]
        return self.g.uncorrected(self.op, self.count, inputs, self.attributes)


_Correction = Callable[[Request], list[Value]]
_FOR_FLOATS: dict[str, _Correction] = {}
_FOR_INTEGERS: dict[str, _Correction] = {}


def _large_enough(pool: Request) -> Value:
    """Returns the pool's input, after a check that a window fits into it. torch refuses a smaller
    input, whereas ONNX Runtime returns an empty result on which a later node may crash."""
    g, x, given = pool.g, pool.x, pool.attributes
    rank = len(given["kernel_shape"])
    pads = given.get("pads") or [0] * 2 * rank
    dilations, strides = (given.get(name) or [1] * rank for name in ("dilations", "strides"))
    for axis, kernel in enumerate(given["kernel_shape"]):
        overhang = strides[axis] - 1 if given.get("ceil_mode") else 0
        least = dilations[axis] * (kernel - 1) + 1 - pads[axis] - pads[axis + rank] - overhang
        if least > 1:
            reason = f"{g.location()} is given an input that is smaller than its window"
            x = g.after(g.require(g.size(x, axis - rank) >= least, reason), x)
    return x


def _corrects(table: dict[str, _Correction], *ops: str) -> Callable[[_Correction], _Correction]:
    def register(correction: _Correction) -> _Correction:
        table.update(dict.fromkeys(ops, correction))
        return correction

    return register


def _nan_along(g: Builder, x: Value, axes: Any, keep: Any) -> Value:
    """Whether ``x`` holds a NaN along ``axes``. A sum of absolute values is NaN only in that
    case."""
    return g.op("IsNaN", g.op("ReduceSum", g.op("Abs", x), axes, keepdims=keep))


@_corrects(_FOR_FLOATS, "ReduceMax", "ReduceMin")
def _extreme(node: Request) -> list[Value]:
    (best,), g = node.plain(), node.g
    total = g.op("ReduceSum", g.op("Abs", node.x), *node.inputs[1:], **node.attributes)
    return [g.with_shape_of(g.op("Where", g.op("IsNaN", total), total, best), best)]


@_corrects(_FOR_FLOATS, "ArgMax", "ArgMin")
def _position(node: Request) -> list[Value]:
    """torch returns the index of the first NaN."""
    (best,), g, given = node.plain(), node.g, node.attributes
    found = _nan_along(g, node.x, [given.get("axis", 0) % node.x.rank], given.get("keepdims", 1))
    (first,) = replace(node, op="ArgMax").plain(g.cast(g.op("IsNaN", node.x), torch.float32))
    return [g.with_shape_of(g.op("Where", found, first, best), best)]


@_corrects(_FOR_FLOATS, "TopK")
def _top(node: Request) -> list[Value]:
    """torch sorts NaN above infinity. In doubles, infinity maps to the largest number and NaN to
    infinity."""
    g, x = node.g, node.x
    keys = g.op("Min", g.cast(x, torch.float64), torch.finfo(torch.float64).max)
    _, places = node.plain(g.with_shape_of(g.op("Where", g.op("IsNaN", x), math.inf, keys), x))
    values = g.op("GatherElements", x, places, axis=node.attributes.get("axis", -1))
    return [g.with_shape_of(values, places), places]


@_corrects(_FOR_FLOATS, "MaxPool")
def _max_pool(node: Request) -> list[Value]:
    """The plain node skips NaN, and gives the lowest finite number for a window of -inf."""
    g, x, alone = node.g, node.x, replace(node, count=1)
    (best,), is_nan = alone.plain(), g.op("IsNaN", x)
    # Pool a grade for each element too: 0 for -inf, 2 for NaN, and 1 for any other value.
    (grade,) = alone.plain(
        g.with_shape_of(g.op("Where", is_nan, 2, g.cast(x > -math.inf, x.dtype)), x)
    )
    ordinary = g.equal(grade, 1)
    dense = set(node.attributes.get("dilations", [1])) == {1}
    if dense and x.dtype == torch.float32 and isinstance(x.dims[1], int):
        values = _blocked_max_pool(alone)
    else:
        unusual = g.op("Where", grade > 1, g.cast(math.nan, x.dtype), -math.inf)
        values = g.op("Where", ordinary, best, unusual)
    if node.count == 1:
        return [g.with_shape_of(values, best)]
    # torch returns the index of a window's last NaN, or of its first -inf.
    order = g.cast(g.reshape(g.arange(g.op("Size", x)), g.sizes(x)), torch.float64)
    _, special = node.plain(g.with_shape_of(g.op("Where", is_nan, order, -1), x))
    return [
        g.with_shape_of(y, best)
        for y in (values, g.op("Where", ordinary, node.plain()[1], special))
    ]


def _blocked_max_pool(node: Request) -> Value:
    """Uses only nodes that ONNX Runtime runs in the blocked layout of its convolutions."""
    g, x = node.g, node.x
    if (producer := g.producers.get(x.name)) and producer.op == "Relu":
        (best,), positive = node.plain(), x
    else:
        # Halving, pooling and doubling leaves the maximum as it is, but overflows the lowest finite
        # number to -inf.
        half, zero = (g.constant([value] * g.static(g.size(x, 1))) for value in (0.5, 0.0))
        (halved,) = node.plain(g.op("BatchNormalization", x, half, zero, zero, half, epsilon=0.5))
        best, positive = halved + halved, g.op("Relu", x)
    # The mean of values that are not negative is NaN only if one of them is. HardSigmoid maps every
    # other mean to 0.
    window = {k: v for k, v in node.attributes.items() if k not in ("dilations", "storage_order")}
    mean = g.op("AveragePool", positive, **window)
    return best + g.op("HardSigmoid", mean, alpha=-1.0, beta=0.0)


@_corrects(_FOR_FLOATS, "ScatterElements")
def _scatter(node: Request) -> list[Value]:
    (best,), g = node.plain(), node.g
    if node.attributes.get("reduction") not in ("min", "max"):
        return [best]
    x, index, updates = node.inputs
    adding = node.attributes | {"reduction": "add"}
    total = g.op("ScatterElements", g.op("Abs", x), index, g.op("Abs", updates), **adding)
    return [g.with_shape_of(g.op("Where", g.op("IsNaN", total), total, best), best)]


@_corrects(_FOR_FLOATS, "GridSample")
def _grid_sample(node: Request) -> list[Value]:
    """With zero padding, torch returns NaN where the sampling position is NaN."""
    (result,), g, grid = node.plain(), node.g, node.inputs[1]
    if node.attributes.get("mode") == "nearest" or "padding_mode" in node.attributes:
        return [result]
    found = g.unsqueeze(_nan_along(g, grid, [grid.rank - 1], False), 1)
    return [g.with_shape_of(g.op("Where", found, math.nan, result), result)]


@_corrects(_FOR_FLOATS, "LogSoftmax")
def _log_softmax(node: Request) -> list[Value]:
    """ONNX Runtime's kernel for doubles does not spread NaN along the axis."""
    g, x = node.g, node.x
    if x.dtype != torch.float64:
        return node.plain()
    axes = [node.attributes.get("axis", -1) % x.rank]
    shifted = x - g.op("ReduceMax", x, axes)
    return [shifted - g.op("Log", g.op("ReduceSum", g.op("Exp", shifted), axes))]


@_corrects(_FOR_FLOATS, "LSTM", "GRU", "RNN")
def _recurrent(node: Request) -> list[Value]:
    """ONNX Runtime clips the gates, which turns NaN into a number. In torch a NaN spreads to all
    later steps."""
    (steps, *finals), g = node.plain(), node.g

    def marks(x: Value) -> Value:
        """NaN for each row that holds one, and 0 for the others."""
        return g.op("Where", _nan_along(g, x, [2], True), g.cast(math.nan, x.dtype), 0)

    by_step = g.unsqueeze(marks(node.x), 1)  # [time, 1, batch, 1]
    directions = {"bidirectional": [0, 1], "reverse": [1]}.get(node.attributes.get("direction", ""))
    running = [g.op("CumSum", by_step, g.constant(0), reverse=back) for back in directions or [0]]
    nan_or_zero = g.op("Concat", *running, axis=1)
    for state in node.inputs[5:7]:
        nan_or_zero = nan_or_zero if state is None else nan_or_zero + marks(state)
    at_end = g.op("ReduceSum", nan_or_zero, [0], keepdims=0)
    return [
        g.with_shape_of(steps + nan_or_zero, steps),
        *(g.with_shape_of(final + at_end, final) for final in finals),
    ]


@_corrects(_FOR_FLOATS, "Sigmoid")
def _sigmoid(node: Request) -> list[Value]:
    """ONNX Runtime's Sigmoid is off by up to 1e-7, which is 0.1% of a probability of 1e-4."""
    g, x = node.g, node.x
    wide = g.cast(x, torch.promote_types(x.dtype, torch.float32))
    result = g.cast(g.op("Reciprocal", g.op("Exp", -wide) + 1), x.dtype)
    g.logits[result.name] = replace(x, samples=None)
    return [result]


@_corrects(_FOR_FLOATS, "Mul")
def _gated(node: Request) -> list[Value]:
    """A sigmoid that multiplies a tensor, as in SiLU, seldom needs :func:`_sigmoid`'s accuracy, and
    runtimes can fuse the plain Sigmoid there."""
    g, gates = node.g, [x.name in node.g.logits for x in node.inputs]
    if g.precise_gates or sum(gates) != 1 or any(x.constant is not None for x in node.inputs):
        return node.plain()
    g.has_fast_gates = True
    factors = [
        g.uncorrected("Sigmoid", 1, [g.logits[x.name]], {})[0] if gate else x
        for x, gate in zip(node.inputs, gates, strict=True)
    ]
    return replace(node, inputs=factors).plain()


@_corrects(_FOR_FLOATS, "MatMul")
def _double_product(node: Request) -> list[Value]:
    """ONNX Runtime 1.24 fuses a MatMul of doubles into a node that it cannot run."""
    g, (a, b) = node.g, node.inputs
    if a.dtype != torch.float64:
        return node.plain()
    if min(a.rank, b.rank) == 1:
        return [g.op("Einsum", a, b, equation="...j,j->..." if b.rank == 1 else "j,...jk->...k")]
    a, b = (g.unsqueeze(x, *range(max(a.rank, b.rank) - x.rank)) for x in (a, b))
    shape = (*inference.broadcast(a.dims[:-2], b.dims[:-2]), a.dims[-2], b.dims[-1])
    return [
        replace(
            g.op("Einsum", a, b, equation="...ij,...jk->...ik"), shape=sizes.name_unknowns(shape)
        )
    ]


@_corrects(_FOR_INTEGERS, "ReduceSum")
def _exact_sum(node: Request) -> list[Value]:
    """Splits the integers into three digits, and sums each digit separately so that doubles stay
    exact. Recombining the sums wraps around, as torch's sum does."""
    g, x = node.g, node.x
    producer = g.producers.get(x.name)
    source = g.variables.get(producer.inputs[0], x) if producer and producer.op == "Cast" else x
    if source.dtype.itemsize <= 2 and not source.dtype.is_floating_point:
        return node.plain()
    rest, digits = g.cast(x, torch.int64), []
    for _ in range(2):
        higher = g.op("Div", rest, _DIGIT)
        digits.append(g.with_shape_of(rest - higher * _DIGIT, x))
        rest = higher
    low, middle, high = (node.plain(digit)[0] for digit in (*digits, rest))
    return [g.cast(g.with_shape_of((high * _DIGIT + middle) * _DIGIT + low, low), x.dtype)]


@_corrects(_FOR_INTEGERS, "ReduceProd")
def _exact_product(node: Request) -> list[Value]:
    (rounded,), g, x = node.plain(), node.g, node.x
    listed = node.inputs[1:] and node.inputs[1].constant
    if listed is None:
        raise Unsupported("a product of integers needs constant axes")
    axes = [int(axis) % x.rank for axis in listed] or list(range(x.rank))
    kept = [axis for axis in range(x.rank) if axis not in axes]
    count, rest = math.prod(g.size(x, axis) for axis in axes), [g.size(x, axis) for axis in kept]
    rows = g.reshape(g.permute(x, axes + kept), [count, *rest])
    (product,) = g.loop(
        count, [g.full(rest, 1, x.dtype)], lambda i, so_far: [so_far * g.op("Gather", rows, i)]
    )
    return [g.unsqueeze(product, *axes) if rounded.rank == x.rank else product]


@_corrects(_FOR_INTEGERS, "Pow")
def _exact_power(node: Request) -> list[Value]:
    """Computes an integer power by repeated squaring."""
    g, (base, exponent) = node.g, node.inputs
    if exponent.dtype.is_floating_point:
        return node.plain()
    if isinstance(known := g.known(exponent), int) and known > 0:
        power = base
        for bit in f"{known:b}"[1:]:
            power = power * power * base if bit == "1" else power * power
        return [power]

    def step(_: Value, result: Value, square: Value, bits: Value) -> list[Value]:
        chosen = g.op("Where", g.equal(bits % 2, 1), result * square, result)
        return [chosen, square * square, g.op("Div", bits, 2)]

    wide, bits = (g.cast(value, torch.int64) for value in node.inputs)
    ones = (wide + bits) * 0 + 1
    power = g.loop(63, [ones, wide, g.op("Abs", bits)], step)[0]
    # A negative power of anything but 1 or -1 is rounded to 0.
    vanishes = (bits < 0) & ~g.equal(g.op("Abs", wide), 1)
    return [g.cast(g.with_shape_of(g.op("Where", vanishes, 0, power), ones), base.dtype)]


@_corrects(_FOR_INTEGERS, "Einsum", "Gemm")
def _rounded_product(node: Request) -> list[Value]:
    raise Unsupported(f"ONNX Runtime's {node.op} rounds large integers")


@_corrects(_FOR_INTEGERS, "Relu")
def _integer_relu(node: Request) -> list[Value]:
    return [node.g.op("Max", node.x, 0)]


@_corrects(_FOR_INTEGERS, "Floor", "Ceil", "Round")
def _already_whole(node: Request) -> list[Value]:
    return [node.x]
