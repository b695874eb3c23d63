"""jitney's warp in standard ONNX.

GridSample has other borders, takes coordinates in float32 and has no rule for w = 0, so the taps
are gathered one by one, from coordinates in float64.
"""

import math
import sys

import torch

from jitney.export.graph.builder import Builder
from jitney.export.graph.value import Int, Value
from jitney.export.lowerings import registry

_FAR = 2.0**29  # A coordinate that is outside any image, and exact as an integer.
_CUBIC = -0.75


def _source_map(g: Builder, matrix: Value, inverse: bool) -> Value:
    """The ``[N, 3, 3]`` map from destination to source pixels, or zeros for a singular matrix."""
    a = g.reshape(g.cast(matrix, torch.float64), [-1, 3, 3])
    if inverse:
        return a
    # Use the adjugate instead of the inverse: with no division, whole-pixel shifts stay exact.
    largest = g.op("ReduceMax", g.op("Abs", a), [1, 2])
    a = a * g.op(
        "Pow", g.cast(2, torch.float64), -g.op("Floor", g.op("Log", largest) / math.log(2))
    )

    def shifted(rows: int, columns: int) -> Value:
        order = [[(i + shift) % 3 for i in range(3)] for shift in (rows, columns)]
        return g.op(
            "Gather", g.op("Gather", a, g.constant(order[0]), axis=1), g.constant(order[1]), axis=2
        )

    first, second = shifted(1, 1) * shifted(2, 2), shifted(1, 2) * shifted(2, 1)
    determinant, magnitude = (
        g.op("ReduceSum", g.slice(terms, 1, 0, 1), [2])
        for terms in (
            a * (first - second),
            g.op("Abs", a) * (g.op("Abs", first) + g.op("Abs", second)),
        )
    )
    regular = g.op("Abs", determinant) > magnitude * (8 * sys.float_info.epsilon)
    return g.op("Where", regular, g.permute(first - second, [0, 2, 1]), 0)


def _weights(g: Builder, fraction: Value, mode: str) -> list[Value]:
    if mode == "bilinear":
        return [1 - fraction, fraction]

    def near(t: Value) -> Value:
        return (t * (_CUBIC + 2) - (_CUBIC + 3)) * t * t + 1

    def far(t: Value) -> Value:
        return t * (t - 1) * (t - 1) * _CUBIC

    return [far(fraction), near(fraction), near(1 - fraction), far(1 - fraction)]


def _taps(
    g: Builder, at: Value, side: Int, mode: str, border: str, dtype: torch.dtype
) -> list[tuple[Value, Value, Value | None]]:
    """Along one axis: each tap's pixel, whether it is inside, and its weight."""
    length = g.cast(side, torch.int64)
    period = g.op("Max", {"reflect_101": 2 * length - 2}.get(border, 2 * length), 2)
    if border in ("constant", "replicate"):
        at = g.op("Max", g.op("Min", at, _FAR), -_FAR)
    else:
        at = g.op("Mod", at, g.cast(period, torch.float64), fmod=1)
    whole = g.op("Round" if mode == "nearest" else "Floor", at)
    weights = [None] if mode == "nearest" else _weights(g, g.cast(at - whole, dtype), mode)
    taps = []
    for offset, weight in enumerate(weights, -1 if mode == "bicubic" else 0):
        index = g.cast(whole, torch.int64) + offset
        if border == "wrap":
            index = index % length
        elif border.startswith("reflect"):
            index = index % period
            index = g.op("Min", index, period - index - int(border == "reflect"))
        clamped = g.op("Max", g.op("Min", index, length - 1), 0)
        taps.append((clamped, g.equal(clamped, index), weight))
    return taps


def warp_perspective(
    g: Builder,
    image: Value,
    matrix: Value,
    size: list[Int] | None = None,
    mode: str = "bilinear",
    border: str = "constant",
    fill: float = 0.0,
    inverse: bool = False,
) -> Value:
    batch = g.unsqueeze(image, *range(4 - image.rank))
    count, channels, rows, columns = g.sizes(batch)
    height, width = size or (rows, columns)
    dtype = torch.float64 if image.dtype == torch.float64 else torch.float32
    limits = None if image.dtype.is_floating_point else torch.iinfo(image.dtype)
    if limits is not None:
        fill = round(min(max(fill, limits.min), limits.max))
    filler = g.cast(g.constant(fill, image.dtype), dtype)

    # Everything from here on is [N, height, width, channels], or broadcasts to it.
    source = g.unsqueeze(_source_map(g, matrix, inverse), 3, 4, 5)
    x = g.unsqueeze(g.cast(g.arange(width), torch.float64), 1)
    y = g.unsqueeze(g.cast(g.arange(height), torch.float64), 1, 2)
    by_x, by_y, offset = (g.op("Gather", source, column, axis=2) for column in range(3))
    u, v, w = (g.op("Gather", by_x * x + (by_y * y + offset), row, axis=1) for row in range(3))
    u, v = u / w, v / w
    finite = (g.op("Abs", u) < math.inf) & (g.op("Abs", v) < math.inf)
    column_taps, row_taps = (
        _taps(g, g.op("Where", finite, at, 0), side, mode, border, dtype)
        for at, side in ((u, columns), (v, rows))
    )

    pixels = g.reshape(g.permute(batch, [0, 2, 3, 1]), [count * rows * columns, channels])
    first = g.unsqueeze(g.arange(count) * rows, 1, 2, 3)

    def blend(values: list[Value], weights: list[Value | None]) -> Value:
        # A sample on a pixel's centre ignores its neighbours, even if they are NaN.
        terms = [
            value
            if weight is None
            else g.op("Where", g.equal(weight, 0), g.cast(0, dtype), value * weight)
            for value, weight in zip(values, weights, strict=True)
        ]
        return sum(terms[1:], terms[0])

    lines = []
    for row, row_inside, _ in row_taps:
        values = []
        for column, column_inside, _ in column_taps:
            found = g.op("Gather", pixels, g.op("Squeeze", (first + row) * columns + column, [3]))
            value = g.cast(found, dtype)
            constant = border == "constant"
            values.append(
                g.op("Where", row_inside & column_inside, value, filler) if constant else value
            )
        lines.append(blend(values, [weight for _, _, weight in column_taps]))
    result = g.op("Where", finite, blend(lines, [weight for _, _, weight in row_taps]), filler)
    if limits is not None:
        result = g.op("Clip", g.op("Round", result), limits.min, limits.max)
    planes = g.permute(g.cast(result, image.dtype), [0, 3, 1, 2])
    return g.reshape(planes, [*g.sizes(image)[:-2], height, width])


def _rounds(image: Value, matrix: Value, size: object, mode: str, *_: object) -> bool:
    """Whether the warp rounds. A value near the midpoint of two levels or pixels may go either
    way."""
    return mode == "nearest" or not image.dtype.is_floating_point


registry.lowers("jitney::warp_perspective", lossy=_rounds)(warp_perspective)
