"""Max, average and adaptive pooling."""

import math
from typing import Any

from jitney.export.graph.builder import Builder
from jitney.export.graph.value import Int, Value
from jitney.export.lowerings.linear_layers import per_axis
from jitney.export.lowerings.registry import lowers
from jitney.export.lowerings.shapes import unfold
from jitney.export.signals import Declined, Unsupported


def _pool(rank: int, op: str) -> Any:
    """Lowers a pool whose window is known only at run time. onnxscript lowers the other pools."""

    def lower(
        g: Builder, x: Value, window: list[Int], stride: list[Int], padding: list[int], *rest: Any
    ) -> Value:
        plain = not any(padding) and all(
            value in (None, False, [1], [1] * rank) for value in rest[:1] + rest[1:][op == "Mean" :]
        )
        if not plain or not any(isinstance(size, Value) for size in [*window, *stride]):
            raise Declined
        pairs = zip(per_axis(window, rank), per_axis(stride or window, rank), strict=True)
        for axis, (size, step) in enumerate(pairs, x.rank - rank):
            if g.dim(size) == x.dims[axis]:
                x = g.op(f"Reduce{op}", x, [axis])
            else:
                x = g.op(f"Reduce{op}", unfold(g, x, axis, size, step), [x.rank], keepdims=0)
        return x

    return lower


def _divided_pool(rank: int) -> Any:
    """Lowers a pool with ``divisor_override``, which ONNX lacks and onnxscript silently ignores."""

    def lower(g: Builder, x: Value, *arguments: Any) -> Value:
        if arguments[-1] is None:
            raise Declined
        window, stride, padding, ceil = g.static(arguments[:4])
        if ceil:
            raise Unsupported("ONNX has no divisor_override with ceil_mode")
        window, single = per_axis(window, rank), x.rank == rank + 1
        settings = {
            "strides": per_axis(stride or window, rank),
            "pads": 2 * per_axis(padding, rank),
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
        indices = g.expand(
            g.reshape(g.arange(math.prod(g.sizes(x)[-rank:])), g.sizes(x)[-rank:]), g.sizes(x)
        )
        # The last axis goes first, so that of equal values the first in memory wins.
        for axis, size in reversed(list(zip(axes, wanted, strict=True))):
            length, order = g.size(x, axis), g.unsqueeze(g.arange(size), 1)
            parts = max(size, 1) if isinstance(size, int) else g.op("Max", size, 1)
            start, end = order * length // parts, ((order + 1) * length + parts - 1) // parts
            at = start + g.arange((length + parts - 1) // parts + 1)
            clamped = g.op("Min", at, end - 1)
            windows = g.op("Gather", x, clamped, axis=axis)
            if op == "Sum":
                spread = range(2, x.rank - axis + 1)
                inside = g.op("Where", g.unsqueeze(at < end, *spread), windows, 0)
                shares = inside / g.cast(g.unsqueeze(end - start, *spread), x.dtype)
                x = g.op("ReduceSum", shares, [axis + 1], keepdims=0)
            else:
                best = g.op("ArgMax", windows, axis=axis + 1)
                chosen = g.op(
                    "GatherElements",
                    g.op("Gather", indices, clamped, axis=axis),
                    best,
                    axis=axis + 1,
                )
                indices = g.op("Squeeze", chosen, [axis + 1])
                x = g.op("ReduceMax", windows, [axis + 1], keepdims=0)
        return x if op == "Sum" else (x, indices)

    return lower


for _rank in (1, 2, 3):
    lowers(f"max_pool{_rank}d")(_pool(_rank, "Max"))
    lowers(f"avg_pool{_rank}d")(_pool(_rank, "Mean"))
    lowers(f"adaptive_avg_pool{_rank}d _adaptive_avg_pool{_rank}d")(_adaptive(_rank, "Sum"))
    lowers(f"adaptive_max_pool{_rank}d")(_adaptive(_rank, "Max"))
