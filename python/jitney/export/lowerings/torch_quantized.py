"""The layers of ``torch.ao.quantization``.

A quantized tensor is held as the floats that it stands for, so ordinary lowerings apply to it, and
each result is rounded to its grid again. Runtimes fuse that pattern into their integer kernels.
"""

from typing import Any

import torch

from jitney.export.graph.builder import Builder
from jitney.export.graph.value import Value
from jitney.export.lowerings import layers, shapes
from jitney.export.lowerings.registry import lowers
from jitney.export.signals import Unsupported

_STORED = {torch.quint8: torch.uint8, torch.qint8: torch.int8}
_OPS = torch.ops.quantized


def _always(*_: Any) -> bool:
    return True


def on_grid(g: Builder, x: Value, sample: torch.Tensor) -> Value:
    """Rounded to the grid of a quantized tensor."""
    if sample.qscheme() != torch.per_tensor_affine or sample.dtype not in _STORED:
        raise Unsupported("only 8-bit activations with one scale are covered")
    grid = g.constant(sample.q_scale()), g.constant(sample.q_zero_point(), _STORED[sample.dtype])
    return g.op("DequantizeLinear", g.op("QuantizeLinear", x, *grid), *grid)


def _weight(g: Builder, weight: torch.Tensor) -> Value:
    if not weight.is_quantized:
        return g.constant(weight)
    if weight.qscheme() == torch.per_tensor_affine:
        scales, zeros, axis = (
            torch.tensor(weight.q_scale()),
            torch.tensor(weight.q_zero_point()),
            None,
        )
    else:
        scales, zeros = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
        axis = weight.q_per_channel_axis()
    codes = g.constant(weight.int_repr())
    grid = g.constant(scales, torch.float32), g.constant(zeros, codes.dtype)
    return g.op("DequantizeLinear", codes, *grid, axis=axis)


def _linear(g: Builder, x: Value, packed: Any, *_: float) -> Value:
    weight, bias = _OPS.linear_unpack(packed)
    return layers.linear(g, x, _weight(g, weight), None if bias is None else g.constant(bias))


def _convolution(g: Builder, x: Value, packed: Any, *_: float) -> Value:
    weight, bias = packed.unpack()
    settings = [packed.stride(), packed.padding(), packed.dilation(), packed.output_padding()]
    if x.rank < weight.dim():  # One dimension is packed as two.
        weight, settings = weight.squeeze(2), [setting[1:] for setting in settings]
    shift = None if bias is None else g.constant(bias)
    stride, padding, dilation, extra = settings
    return layers.convolution(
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
    """The input is rounded to a grid that spans it, with 7 bits if ``narrow``."""
    top = 127 if narrow else 255
    low, high = (g.op(op, g.op(f"Reduce{op}", x, keepdims=0), 0) for op in ("Min", "Max"))
    scale = g.op("Where", high > low, g.op("Max", (high - low) / top, 6.1e-5), 0.1)
    zero = g.op("Round", -low / scale)
    return _linear(
        g, (g.op("Clip", g.op("Round", x / scale) + zero, 0, 255) - zero) * scale, packed
    )


def _register(name: str, lowering: Any) -> None:
    """And its form with a ReLU."""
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
