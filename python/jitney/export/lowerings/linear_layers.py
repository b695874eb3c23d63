"""Linear layers and convolutions."""

from typing import Any, TypeVar

from jitney.export.graph.builder import Builder
from jitney.export.graph.value import Value
from jitney.export.lowerings.registry import lowers

T = TypeVar("T")


@lowers("linear")
def linear(g: Builder, x: Value, weight: Value, bias: Value | None) -> Value:
    if x.rank == weight.rank == 2:
        return g.op("Gemm", x, weight, bias, transB=1)
    product = x @ g.permute(weight, range(weight.rank)[::-1])
    return product if bias is None else product + bias


def per_axis(values: list[T], rank: int) -> list[T]:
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
    dilation = per_axis(dilation, rank)
    if padding == "same":
        spans = [gap * (g.static(g.size(weight, 2 + i)) - 1) for i, gap in enumerate(dilation)]
        pads = [span // 2 for span in spans] + [span - span // 2 for span in spans]
    else:
        pads = 2 * per_axis([0] if isinstance(padding, str) else padding, rank)
    settings = {"strides": per_axis(stride, rank), "pads": pads, "dilations": dilation}
    if transposed:
        settings["output_padding"] = per_axis(extra, rank)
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
