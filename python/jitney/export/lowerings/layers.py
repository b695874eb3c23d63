"""The layers of ``torch.nn``, as scripts and traces call them."""

import math
from typing import Any, TypeVar

import torch

from jitney.export.graph.builder import Builder
from jitney.export.graph.value import Int, Number, Value
from jitney.export.lowerings.registry import lowers
from jitney.export.lowerings.shapes import unfold
from jitney.export.signals import Declined, Unsupported

T = TypeVar("T")


@lowers("linear")
def linear(g: Builder, x: Value, weight: Value, bias: Value | None) -> Value:
    if x.rank == weight.rank == 2:
        return g.op("Gemm", x, weight, bias, transB=1)
    product = x @ g.permute(weight, range(weight.rank)[::-1])
    return product if bias is None else product + bias


def _per_axis(values: list[T], rank: int) -> list[T]:
    return list(values) * rank if len(values) == 1 else list(values)


@lowers("convolution _convolution")
def convolution(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int] | str,
    dilation: list[int],
    transposed: bool,
    extra: list[int],
    groups: int,
    *_: Any,
) -> Value:
    rank, single = weight.rank - 2, x.rank < weight.rank
    dilation = _per_axis(dilation, rank)
    if padding == "same":
        spans = [gap * (g.static(g.size(weight, 2 + i)) - 1) for i, gap in enumerate(dilation)]
        pads = [span // 2 for span in spans] + [span - span // 2 for span in spans]
    else:
        pads = 2 * _per_axis([0] if isinstance(padding, str) else padding, rank)
    settings = {"strides": _per_axis(stride, rank), "pads": pads, "dilations": dilation}
    if transposed:
        settings["output_padding"] = _per_axis(extra, rank)
    batch = g.unsqueeze(x, 0) if single else x
    y = g.op(
        "ConvTranspose" if transposed else "Conv", batch, weight, bias, group=groups, **settings
    )
    return g.op("Squeeze", y, [0]) if single else y


@lowers("conv1d conv2d conv3d _convolution_mode")
def _conv(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int] | str,
    dilation: list[int],
    groups: int,
) -> Value:
    return convolution(g, x, weight, bias, stride, padding, dilation, False, [0], groups)


@lowers("conv_transpose1d conv_transpose2d conv_transpose3d")
def _conv_transpose(
    g: Builder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int],
    extra: list[int],
    groups: int,
    dilation: list[int],
) -> Value:
    return convolution(g, x, weight, bias, stride, padding, dilation, True, extra, groups)


def _standardised(g: Builder, x: Value, axes: list[int], eps: float) -> Value:
    centred = x - g.op("ReduceMean", x, axes)
    return centred / g.op("Sqrt", g.op("ReduceMean", centred * centred, axes) + eps)


def _by_channel(g: Builder, x: Value, weight: Value | None, bias: Value | None) -> Value:
    spread = range(1, x.rank - 1)
    x = x if weight is None else x * g.unsqueeze(g.cast(weight, x.dtype), *spread)
    return x if bias is None else x + g.unsqueeze(g.cast(bias, x.dtype), *spread)


def _running_norm(per_sample: bool) -> Any:
    def lower(
        g: Builder,
        x: Value,
        weight: Value | None,
        bias: Value | None,
        mean: Value | None,
        variance: Value | None,
        measured: bool,
        momentum: Number,
        eps: float,
        *_: Any,
    ) -> Value:
        channels = [g.size(x, 1)]
        scale, shift = (
            g.full(channels, fill, x.dtype) if given is None else g.cast(given, x.dtype)
            for given, fill in ((weight, 1), (bias, 0))
        )
        if not measured:
            statistics = (g.cast(given, x.dtype) for given in (mean, variance))
            return g.op("BatchNormalization", x, scale, shift, *statistics, epsilon=eps)
        if per_sample and x.dtype != torch.float64:
            return g.op("InstanceNormalization", x, scale, shift, epsilon=eps)
        axes = [*([] if per_sample else [0]), *range(2, x.rank)]
        return _by_channel(g, _standardised(g, x, axes, eps), weight, bias)

    return lower


lowers("batch_norm")(_running_norm(False))
lowers("instance_norm")(_running_norm(True))


@lowers("layer_norm")
def _layer_norm(
    g: Builder,
    x: Value,
    shape: list[Int],
    weight: Value | None,
    bias: Value | None,
    eps: float,
    *_: Any,
) -> Value:
    first = x.rank - len(shape)
    if g.opset >= 17 and x.dtype != torch.float64:
        scale = g.full(g.sizes(x)[first:], 1, x.dtype) if weight is None else weight
        return g.op("LayerNormalization", x, scale, bias, axis=-len(shape), epsilon=eps)
    x = _standardised(g, x, list(range(first, x.rank)), eps)
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@lowers("group_norm")
def _group_norm(
    g: Builder, x: Value, groups: Int, weight: Value | None, bias: Value | None, eps: float, *_: Any
) -> Value:
    grouped = g.reshape(x, [g.size(x, 0), groups, math.prod(g.sizes(x)[1:]) // groups])
    return _by_channel(g, g.reshape(_standardised(g, grouped, [2], eps), g.sizes(x)), weight, bias)


@lowers("rms_norm")
def _rms_norm(
    g: Builder, x: Value, shape: list[Int], weight: Value | None, eps: float | None
) -> Value:
    wide = g.cast(x, torch.promote_types(x.dtype, torch.float32))
    power = g.op("ReduceMean", wide * wide, list(range(x.rank - len(shape), x.rank)))
    normal = wide / g.op("Sqrt", power + (torch.finfo(wide.dtype).eps if eps is None else eps))
    return normal if weight is None else normal * g.cast(weight, wide.dtype)


def _pool(rank: int, op: str) -> Any:
    """onnxscript has the pools whose window is a constant."""

    def lower(
        g: Builder, x: Value, window: list[Int], stride: list[Int], padding: list[int], *rest: Any
    ) -> Value:
        plain = not any(padding) and all(
            value in (None, False, [1], [1] * rank) for value in rest[:1] + rest[1:][op == "Mean" :]
        )
        if not plain or not any(isinstance(size, Value) for size in [*window, *stride]):
            raise Declined
        pairs = zip(_per_axis(window, rank), _per_axis(stride or window, rank), strict=True)
        for axis, (size, step) in enumerate(pairs, x.rank - rank):
            if g.dim(size) == x.dims[axis]:
                x = g.op(f"Reduce{op}", x, [axis])
            else:
                x = g.op(f"Reduce{op}", unfold(g, x, axis, size, step), [x.rank], keepdims=0)
        return x

    return lower


def _divided_pool(rank: int) -> Any:
    """ONNX has no ``divisor_override``, and onnxscript leaves it out in silence."""

    def lower(g: Builder, x: Value, *arguments: Any) -> Value:
        if arguments[-1] is None:
            raise Declined
        window, stride, padding, ceil = g.static(arguments[:4])
        if ceil:
            raise Unsupported("ONNX has no divisor_override with ceil_mode")
        window, single = _per_axis(window, rank), x.rank == rank + 1
        settings = {
            "strides": _per_axis(stride or window, rank),
            "pads": 2 * _per_axis(padding, rank),
        }
        means = g.op(
            "AveragePool",
            g.unsqueeze(x, *[0] * single),
            kernel_shape=window,
            count_include_pad=1,
            **settings,
        )
        sums = means * (math.prod(window) / g.static(arguments[-1]))
        return g.op("Squeeze", sums, [0]) if single else sums

    return lower


lowers("avg_pool2d")(_divided_pool(2))
lowers("avg_pool3d")(_divided_pool(3))


def _adaptive(rank: int, op: str) -> Any:
    def lower(g: Builder, x: Value, wanted: list[Int]) -> Value | tuple[Value, Value]:
        wanted = list(wanted) * rank if len(wanted) == 1 else wanted
        axes = list(range(x.rank - rank, x.rank))
        if all(g.dim(size) == 1 for size in wanted) and op == "Sum":
            return (
                g.op("GlobalAveragePool", x) if x.rank == rank + 2 else g.op("ReduceMean", x, axes)
            )
        places = g.expand(
            g.reshape(g.arange(math.prod(g.sizes(x)[-rank:])), g.sizes(x)[-rank:]), g.sizes(x)
        )
        # The last axis goes first, so that of equal values the first in memory wins.
        for axis, size in reversed(list(zip(axes, wanted, strict=True))):
            length, order = g.size(x, axis), g.unsqueeze(g.arange(size), 1)
            parts = max(size, 1) if isinstance(size, int) else g.op("Max", size, 1)
            start, end = order * length // parts, ((order + 1) * length + parts - 1) // parts
            at = start + g.arange((length + parts - 1) // parts + 1)
            held = g.op("Min", at, end - 1)
            windows = g.op("Gather", x, held, axis=axis)
            if op == "Sum":
                spread = range(2, x.rank - axis + 1)
                inside = g.op("Where", g.unsqueeze(at < end, *spread), windows, 0)
                shares = inside / g.cast(g.unsqueeze(end - start, *spread), x.dtype)
                x = g.op("ReduceSum", shares, [axis + 1], keepdims=0)
            else:
                best = g.op("ArgMax", windows, axis=axis + 1)
                chosen = g.op(
                    "GatherElements", g.op("Gather", places, held, axis=axis), best, axis=axis + 1
                )
                places = g.op("Squeeze", chosen, [axis + 1])
                x = g.op("ReduceMax", windows, [axis + 1], keepdims=0)
        return x if op == "Sum" else (x, places)

    return lower


for _rank in (1, 2, 3):
    lowers(f"max_pool{_rank}d")(_pool(_rank, "Max"))
    lowers(f"avg_pool{_rank}d")(_pool(_rank, "Mean"))
    lowers(f"adaptive_avg_pool{_rank}d _adaptive_avg_pool{_rank}d")(_adaptive(_rank, "Sum"))
    lowers(f"adaptive_max_pool{_rank}d")(_adaptive(_rank, "Max"))


@lowers("scaled_dot_product_attention")
def _attention(
    g: Builder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    dropout: float,
    causal: bool,
    scale: Number | None = None,
    enable_gqa: bool = False,
) -> Value:
    if enable_gqa:
        heads = g.size(q, -3)
        k, v = (
            g.op("Gather", x, g.arange(heads) // (heads // g.size(x, -3)), axis=-3) for x in (k, v)
        )
    if scale is None:
        width = g.size(q, -1)
        scale = (
            width**-0.5
            if isinstance(width, int)
            else 1 / g.op("Sqrt", g.cast(width, torch.float32))
        )
    scores = (q @ g.move(k, -1, -2)) * g.cast(scale, q.dtype)
    if causal:
        scores = g.op(
            "Where",
            g.unsqueeze(g.arange(g.size(q, -2)), 1) >= g.arange(g.size(k, -2)),
            scores,
            -math.inf,
        )
    if mask is None:
        return _weighted(g, scores, v)
    bias = (
        g.op("Where", mask, g.cast(0, q.dtype), -math.inf)
        if mask.dtype == torch.bool
        else g.cast(mask, q.dtype)
    )
    # A query that may attend to nothing gives zeros.
    seeing = (
        g.op("ReduceSum", g.cast(~g.equal(bias, -math.inf), torch.float32), [bias.rank - 1]) > 0
    )
    opened = g.op("Where", seeing, bias, 0)
    return _weighted(g, scores + opened, v) * g.cast(seeing, q.dtype)


def _weighted(g: Builder, scores: Value, v: Value) -> Value:
    """torch gives zeros where all of a query's scores overflow to -inf, and Softmax gives NaN."""
    (top,) = g.uncorrected("ReduceMax", 1, [scores, g.constant([scores.rank - 1])], {})
    result = g.op("Softmax", scores) @ v
    return g.like(g.op("Where", g.equal(top, -math.inf), 0, result), result)
