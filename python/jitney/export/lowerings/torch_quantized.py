"""The layers of ``torch.ao.quantization``.

A quantized tensor is held as the floats that it stands for, so ordinary lowerings apply to it, and
each result is rounded to its grid again. Runtimes fuse that pattern into their integer kernels.
"""

from typing import Any

import torch

from jitney.export.graph.builder import Builder
from jitney.export.graph.value import Value
from jitney.export.lowerings import linear_layers, shapes
from jitney.export.lowerings.registry import lowers
from jitney.export.signals import Unsupported

_STORED = {torch.quint8: torch.uint8, torch.qint8: torch.int8}
_OPS = torch.ops.quantized


def _always(*_: Any) -> bool:
    return True


def on_grid(g: Builder, x: Value, sample: torch.Tensor) -> Value:
    """Rounds ``x`` with the scale and zero point of the quantized tensor ``sample``."""
    if sample.qscheme() != torch.per_tensor_affine or sample.dtype not in _STORED:
        raise Unsupported("only 8-bit activations with one scale are supported")
    grid = g.constant(sample.q_scale()), g.constant(sample.q_zero_point(), _STORED[sample.dtype])
    return g.op("DequantizeLinear", g.op("QuantizeLinear", x, *grid), *grid)


def _grid(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, int | None]:
    """The scales and zero points of a quantized weight, and the axis that they lie along."""
    if weight.qscheme() == torch.per_tensor_affine:
        return torch.tensor(weight.q_scale()), torch.tensor(weight.q_zero_point()), None
    scales, zeros = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
    return scales.float(), zeros, weight.q_per_channel_axis()


def _weight(g: Builder, weight: torch.Tensor) -> Value:
    if not weight.is_quantized:
        return g.constant(weight)
    codes, (scales, zeros, axis) = g.constant(weight.int_repr()), _grid(weight)
    grid = g.constant(scales), g.constant(zeros, codes.dtype)
    return g.op("DequantizeLinear", codes, *grid, axis=axis)


def _linear(g: Builder, x: Value, packed: Any, *_: float) -> Value:
    weight, bias = _OPS.linear_unpack(packed)
    return linear_layers.linear(
        g, x, _weight(g, weight), None if bias is None else g.constant(bias)
    )


def _convolution(g: Builder, x: Value, packed: Any, *_: float) -> Value:
    weight, bias = packed.unpack()
    settings = [packed.stride(), packed.padding(), packed.dilation(), packed.output_padding()]
    if x.rank < weight.dim():  # torch packs a 1-D convolution as a 2-D one.
        weight, settings = weight.squeeze(2), [setting[1:] for setting in settings]
    shift = None if bias is None else g.constant(bias)
    stride, padding, dilation, extra = settings
    return linear_layers.convolution(
        g,
        x,
        _weight(g, weight),
        shift,
        stride,
        padding,
        dilation,
        packed.transpose(),
        extra,
        packed.groups(),
    )


def _dynamic_linear(g: Builder, x: Value, packed: Any, narrow: bool) -> Value:
    """Quantizes the input over its own range, to 7 bits if ``narrow`` and otherwise to 8.

    The product is in integers, and exact, as in torch. Even the smallest error in it would make the
    next such layer round some values differently.
    """
    top = 127 if narrow else 255
    low, high = (g.op(op, g.op(f"Reduce{op}", x, keepdims=0), 0) for op in ("Min", "Max"))
    step = (g.cast(high, torch.float64) - g.cast(low, torch.float64)) / top
    step = g.op("Where", high > low, g.op("Max", step, 6.1e-5), 0.1)
    zero = g.cast(g.op("Round", -g.cast(low, torch.float64) / step), x.dtype)
    scale = g.cast(step, x.dtype)
    levels = g.op("Clip", g.op("Round", x * (1 / scale)) + zero, 0, 255)

    weight, bias = _OPS.linear_unpack(packed)
    scales, zeros, _ = _grid(weight)
    # Without VNNI, ONNX Runtime's kernel for signed weights overflows on inputs of 8 bits.
    offset, stored = (0, torch.int8) if narrow else (128, torch.uint8)
    codes, shifts = (g.constant(t.int() + offset, stored) for t in (weight.int_repr().t(), zeros))
    inputs = g.cast(levels, torch.uint8), codes, g.cast(zero, torch.uint8), shifts
    product = g.cast(g.op("MatMulInteger", *inputs), x.dtype) * (scale * g.constant(scales))
    return product if bias is None else product + g.constant(bias)


def _register(name: str, lowering: Any) -> None:
    """Registers a lowering, and its variant with a fused ReLU."""
    stem, dynamic, _ = name.partition("_dynamic")
    lowers(f"quantized::{name}", lossy=_always)(lowering)
    lowers(f"quantized::{stem}_relu{dynamic}", lossy=_always)(
        lambda g, *arguments: g.op("Relu", lowering(g, *arguments))
    )


_register("linear", _linear)
_register("linear_dynamic", _dynamic_linear)
_register("add", lambda g, a, b, *_: a + b)
_register("mul", lambda g, a, b, *_: a * b)
_register("cat", lambda g, tensors, axis, *_: shapes.cat(g, tensors, axis))
for _rank in (1, 2, 3):
    _register(f"conv{_rank}d", _convolution)


@lowers("quantize_per_tensor.default", lossy=_always)
def _quantize(g: Builder, x: Value, scale: float, zero: int, *_: Any) -> Value:
    return x


@lowers("dequantize.self dequantize.tensor")
def _dequantize(g: Builder, x: Value) -> Value:
    return x
