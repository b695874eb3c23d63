"""``F.interpolate``, with the same output sizes and the same rounding of positions as in torch."""

import math
from typing import Any

import torch

from jitney.export.graph.builder import Builder
from jitney.export.graph.value import Int, Value
from jitney.export.lowerings.registry import lowers
from jitney.export.signals import Unsupported

# The coefficient of torch's cubic kernel, without antialiasing and with it.
_CUBIC, _SMOOTH_CUBIC = -0.75, -0.5
_SMALL_IMAGE = 128  # torch uses another kernel when the result's height plus width is at most this.


def _resize(mode: str, antialias: bool = False) -> Any:
    def lower(g: Builder, x: Value, size: list[Int] | None, *rest: Any) -> Value:
        nearest = mode.startswith("nearest")
        corners, scales = not nearest and g.static(rest[0]), rest[not nearest :]
        factors = g.static(scales[0] if isinstance(scales[0], list) else scales)
        factors = None if any(factor is None for factor in factors) else factors
        given = g.sizes(x)[2:]
        if size is None:
            size = [_scaled(g, *pair) for pair in zip(given, factors or (), strict=True)]
            for length, factor in zip(size, factors or (), strict=True):
                g.require(factor >= 1 or length > 0, f"{g.location()} would leave no pixel")
        whole = factors is not None and all(factor == int(factor) for factor in factors)
        if nearest and not (whole and mode == "nearest"):
            for axis, (n, wanted) in enumerate(zip(given, size, strict=True)):
                order = _nearest(g, n, wanted, factors and factors[axis], mode != "nearest")
                if mode == "nearest" and factors and len(size) == 2:
                    order = _with_shortcut(g, order, n, wanted, size[0] + size[1])
                x = g.op("Gather", x, order, axis=2 + axis)
            return x
        if antialias and (corners or g.opset < 18):
            raise Unsupported("ONNX cannot antialias with aligned corners, or before opset 18")
        transformation = "asymmetric" if nearest else "align_corners" if corners else "half_pixel"
        settings = {
            "mode": mode,
            "coordinate_transformation_mode": transformation,
            "nearest_mode": "floor" if nearest else None,
            "antialias": antialias,
            "exclude_outside": antialias,
            "cubic_coeff_a": _SMOOTH_CUBIC if antialias else None,
        }
        if factors is None or corners:
            return g.op("Resize", x, None, None, [*g.sizes(x)[:2], *size], **settings)
        if all(map(_suits_resize, factors)) and not antialias:
            y = g.op("Resize", x, None, g.constant([1.0, 1.0, *factors]), **settings)
        elif not x.dtype.is_floating_point:
            fitted = [_fitted(g, *each) for each in zip(given, size, factors, strict=True)]
            y = g.op("Resize", x, None, g.vector([1.0, 1.0, *fitted], torch.float32), **settings)
        else:
            if antialias:  # torch's kernel reads the wrong rows for a result of one column.
                reason = f"{g.location()} cannot antialias to a width of 1"
                g.require((size[-1] > 1) | (size[0] <= 1), reason, original_fails=False, final=True)
            y = g.cast(x, torch.promote_types(x.dtype, torch.float32))
            for axis in reversed(range(len(size))):
                along = _antialiased if antialias else _interpolated
                y = along(g, y, 2 + axis, size[axis], factors[axis], mode)
        for axis, length in enumerate(size):
            y = g.with_size(y, 2 + axis, length)
        return y

    return lower


def _scaled(g: Builder, given: Int, factor: float) -> Int:
    """torch computes the new size in doubles."""
    exact = factor == int(factor)
    size: Int = g.known(
        given * int(factor) if exact else g.cast(g.cast(given, torch.float64) * factor, torch.int64)
    )
    return size


def _suits_resize(factor: float) -> bool:
    """Whether ONNX's Resize matches torch for this factor. Resize computes the new size in float32,
    which is exact only for a factor with few bits. Also, a factor just above 1 leaves a short axis
    at its size, which is a special case in torch."""
    return (16.0 * factor).is_integer() and not 1 < factor < 1.5


def _fitted(g: Builder, given: Int, size: Int, factor: float) -> Value:
    """Returns a float32 close to ``factor``, from which Resize computes exactly ``size``."""
    before, after = (g.cast(length, torch.float32) for length in (given, size))
    miss = after - g.op("Floor", before * factor)
    return (miss * 2.0**-22 + 1) * factor


def _nearest(g: Builder, given: Int, size: Int, factor: float | None, exact: bool) -> Value:
    """The source index of each output pixel. It rounds as torch does, or ties would pick another
    pixel."""
    scale = (
        g.cast(1 / factor, torch.float32)
        if factor
        else g.cast(given, torch.float32) / g.cast(size, torch.float32)
    )
    at = (g.cast(g.arange(size), torch.float32) + (0.5 if exact else 0)) * scale
    return g.op("Min", g.cast(at, torch.int64), g.cast(given, torch.int64) - 1)


def _with_shortcut(g: Builder, order: Value, given: Int, size: Int, extent: Int) -> Value:
    """torch's kernel for small images ignores the factor on an axis whose size stays or doubles."""
    small = g.op("LessOrEqual", g.cast(extent, torch.int64), _SMALL_IMAGE)
    plain = g.equal(size, given) | g.equal(size, 2 * given)
    return g.op("Where", small & plain, g.arange(size) * given // size, order)


def _interpolated(g: Builder, x: Value, axis: int, size: Int, factor: float, mode: str) -> Value:
    """Resizes one axis, as a weighted sum of the two or four pixels around each position."""
    given, order = g.cast(g.size(x, axis), torch.int64), g.cast(g.arange(size), torch.float64)
    # torch rounds the scale, and then each position once, in a fused multiply-add.
    scale = torch.tensor(1 / factor, dtype=x.dtype).item()
    at = g.cast((order + 0.5) * scale - 0.5, x.dtype)
    if mode == "linear":
        at = g.op("Where", g.equal(given, size), g.cast(order, x.dtype), g.op("Max", at, 0))
    before = g.op("Floor", at)
    part = at - before
    if mode == "linear":
        weights = {0: 1 - part, 1: part}
    else:
        weights = {-1: _far(part + 1), 0: _near(part), 1: _near(1 - part), 2: _far(2 - part)}
    terms = []
    for offset, weight in weights.items():
        source = g.op("Min", g.op("Max", g.cast(before, torch.int64) + offset, 0), given - 1)
        pixels = g.op("Gather", x, source, axis=axis)
        terms.append(pixels * g.unsqueeze(weight, *range(1, x.rank - axis)))
    return g.op("Sum", *terms)


def _antialiased(g: Builder, x: Value, axis: int, size: Int, factor: float, mode: str) -> Value:
    """Resizes one axis with a kernel that widens as the axis shrinks."""
    given, order = g.cast(g.size(x, axis), torch.int64), g.unsqueeze(g.arange(size), 1)
    kept = g.equal(given, size)  # torch leaves such an axis alone.
    scale = torch.tensor(1 / factor, dtype=x.dtype).item()
    centre = g.cast((g.cast(order, torch.float64) + 0.5) * scale, x.dtype)
    reach = math.ceil(max(scale, 1) * (1 if mode == "linear" else 2))
    nearest = g.op("Where", kept, order, g.cast(centre, torch.int64))
    sources = nearest + g.constant(list(range(-reach, reach + 1)))
    distance = g.op("Abs", g.cast(sources, x.dtype) - centre + 0.5) / max(scale, 1)
    if mode == "linear":
        weights = g.op("Relu", 1 - distance)
    else:
        outer = g.op("Where", distance < 2, _far(distance, _SMOOTH_CUBIC), 0)
        weights = g.op("Where", distance < 1, _near(distance, _SMOOTH_CUBIC), outer)
    weights = g.op("Where", kept, g.cast(g.equal(sources, order), x.dtype), weights)
    inside = g.op("Min", g.op("Max", sources, 0), given - 1)
    weights = g.op("Where", g.equal(inside, sources), weights, 0)
    shares = g.unsqueeze(weights / g.op("ReduceSum", weights, [1]), *range(2, x.rank - axis + 1))
    return g.op("ReduceSum", g.op("Gather", x, inside, axis=axis) * shares, [axis + 1], keepdims=0)


def _near(distance: Value, a: float = _CUBIC) -> Value:
    """The cubic kernel up to a distance of 1."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def _far(distance: Value, a: float = _CUBIC) -> Value:
    """The cubic kernel from a distance of 1 to 2."""
    return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a


for _rank, _name in enumerate(("linear1d", "bilinear2d", "trilinear3d"), 1):
    lowers(f"upsample_{_name}")(_resize("linear"))
    lowers(f"upsample_nearest{_rank}d")(_resize("nearest"))
    lowers(f"_upsample_nearest_exact{_rank}d")(_resize("nearest-exact"))
lowers("upsample_bicubic2d")(_resize("cubic"))
lowers("_upsample_bilinear2d_aa")(_resize("linear", True))
lowers("_upsample_bicubic2d_aa")(_resize("cubic", True))
