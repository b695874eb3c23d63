"""Operators that reduce or order a tensor along its axes."""

import math
from collections.abc import Callable

import torch

from jitney.export.graph.builder import Builder
from jitney.export.graph.value import Int, Number, Value
from jitney.export.lowerings.registry import lowers

Axes = int | list[int] | None


def _listed(x: Value, axes: Axes) -> list[int]:
    if x.rank == 0 or axes is None or axes == []:
        return list(range(x.rank))
    # ONNX Runtime mishandles negative axes of an empty tensor, so make them positive.
    return [axis % x.rank for axis in ([axes] if isinstance(axes, int) else axes)]


def _nonempty(g: Builder, x: Value, axes: Axes) -> Value:
    """Refuses an empty dimension, whose maximum is an error in torch and -inf in ONNX."""
    count = math.prod(g.size(x, axis) for axis in _listed(x, axes))
    return g.after(g.require(count > 0, f"{g.location()} is given an empty dimension"), x)


def _reduce(g: Builder, op: str, x: Value, axes: Axes, keep: bool) -> Value:
    if op in ("ReduceMax", "ReduceMin"):
        x = _nonempty(g, x, axes)
    return g.op(op, x, _listed(x, axes), keepdims=keep) if x.rank else x


def _count(g: Builder, x: Value, axes: Axes) -> Value:
    return g.cast(math.prod(g.size(x, axis) for axis in _listed(x, axes)), x.dtype)


def _plain(op: str) -> Callable[..., Value]:
    def lower(g: Builder, x: Value, axes: Axes = None, keep: bool = False) -> Value:
        return _reduce(g, op, g.cast(x, g.dtype), axes, keep)

    return lower


lowers("sum.default sum.dim_IntList")(_plain("ReduceSum"))
lowers("prod")(_plain("ReduceProd"))
lowers("amax max.default")(_plain("ReduceMax"))
lowers("amin min.default")(_plain("ReduceMin"))


@lowers("mean")
def _mean(g: Builder, x: Value, axes: Axes = None, keep: bool = False) -> Value:
    x = g.cast(x, g.dtype)
    count = _count(g, x, axes)
    if count.constant is not None and g.known(count):
        return _reduce(g, "ReduceMean", x, axes, keep)
    # The mean of no elements is NaN in torch, and 0 in ONNX Runtime.
    return _reduce(g, "ReduceMean", x, axes, keep) * (count / count)


@lowers("count_nonzero")
def _count_nonzero(g: Builder, x: Value, axes: Axes = None, keep: bool = False) -> Value:
    return _reduce(g, "ReduceSum", g.cast(g.cast(x, torch.bool), torch.int64), axes, keep)


@lowers("any.default any.dim any.dims")
def _any(g: Builder, x: Value, axes: Axes = None, keep: bool = False) -> Value:
    return g.cast(x if axes == [] else _count_nonzero(g, x, axes, keep), torch.bool)


@lowers("all.default all.dim all.dims")
def _all(g: Builder, x: Value, axes: Axes = None, keep: bool = False) -> Value:
    return ~_any(g, ~g.cast(x, torch.bool), axes, keep)


def _position(op: str) -> Callable[..., Value]:
    def lower(g: Builder, x: Value, axis: int | None = None, keep: bool = False) -> Value:
        x = _nonempty(g, x, axis)
        if axis is None or x.rank == 0:
            found = g.op(op, g.reshape(x, [-1]), keepdims=0)
            return g.reshape(found, [1] * x.rank * keep)
        return g.op(op, x, axis=axis % x.rank, keepdims=keep)

    return lower


def _with_position(name: str) -> Callable[..., tuple[Value, Value]]:
    def lower(g: Builder, x: Value, axis: int, keep: bool) -> tuple[Value, Value]:
        return _reduce(g, f"Reduce{name}", x, axis, keep), _position(f"Arg{name}")(g, x, axis, keep)

    return lower


for _name in ("Max", "Min"):
    lowers(f"arg{_name.lower()}")(_position(f"Arg{_name}"))
    lowers(f"{_name.lower()}.dim")(_with_position(_name))


def _moments(
    g: Builder, x: Value, axes: Axes, correction: Number | None, keep: bool
) -> tuple[Value, Value]:
    """Returns the variance and the mean. As in torch, the variance is computed in doubles, so that
    the standard deviation of huge values stays finite."""
    wide = g.cast(x, torch.float64)
    centred = wide - _reduce(g, "ReduceMean", wide, axes, True)
    freedom = _count(g, wide, axes) - g.cast(1 if correction is None else correction, wide.dtype)
    variance = _reduce(g, "ReduceSum", centred * centred, axes, keep) / g.op("Max", freedom, 0)
    return variance, _mean(g, x, axes, keep)


def _spread(root: bool, with_mean: bool) -> dict[str, Callable[..., Value | tuple[Value, Value]]]:
    def by_correction(
        g: Builder, x: Value, axes: Axes, correction: Number | None = None, keepdim: bool = False
    ) -> Value | tuple[Value, Value]:
        variance, mean = _moments(g, x, axes, correction, keepdim)
        spread = g.op("Sqrt", variance) if root else variance
        return (spread, mean) if with_mean else spread

    def over_all(g: Builder, x: Value, unbiased: bool) -> Value | tuple[Value, Value]:
        return by_correction(g, x, None, unbiased)

    return {"correction": by_correction, "dim": by_correction, "default": over_all}


for _name in ("var", "std", "var_mean", "std_mean"):
    for _overload, _lowering in _spread(_name.startswith("std"), _name.endswith("mean")).items():
        lowers(f"{_name}.{_overload}")(_lowering)


@lowers("linalg_vector_norm norm")
def _norm(
    g: Builder, x: Value, order: float | None, axes: Axes = None, keep: bool = False
) -> Value:
    x, order = g.cast(x, g.dtype), 2 if order is None else order
    size = g.op("Abs", x)
    if order == 0:
        return _count_nonzero(g, x, axes, keep)
    if math.isinf(order):
        return _reduce(g, "ReduceMax" if order > 0 else "ReduceMin", size, axes, keep)
    if order in (1, 2):
        return _reduce(g, f"ReduceL{int(order)}", x if x.rank else size, axes, keep)
    total = _reduce(g, "ReduceSum", g.op("Pow", size, g.cast(order, x.dtype)), axes, keep)
    return g.op("Pow", total, g.cast(1 / order, x.dtype))


@lowers("frobenius_norm")
def _frobenius_norm(g: Builder, x: Value, axes: Axes, keep: bool) -> Value:
    return _norm(g, x, 2, axes, keep)


@lowers("cumsum")
def _cumsum(g: Builder, x: Value, axis: int) -> Value:
    x = g.cast(x, g.dtype)
    return g.op("CumSum", x, g.constant(axis)) if x.rank else x


@lowers("cumprod")
def _cumprod(g: Builder, x: Value, axis: int) -> Value:
    rows = g.move(g.cast(x, g.dtype), axis, 0)

    def step(index: Value, product: Value) -> list[Value]:
        return [product * g.op("Gather", rows, index)] * 2

    ones = g.full(g.sizes(rows)[1:], 1, g.dtype)
    return g.move(g.loop(g.size(rows, 0), [ones], step)[1], 0, axis)


@lowers("topk")
def _topk(
    g: Builder, x: Value, count: Int, axis: int, largest: bool, _: bool = True
) -> tuple[Value, ...]:
    found = g.ops("TopK", 2, x, [count], axis=axis, largest=largest)
    shape = [*g.sizes(x)[: axis % x.rank], count, *g.sizes(x)[axis % x.rank + 1 :]]
    return tuple(
        g.reshape(part, shape) if g.dim(count) != part.dims[axis] else part for part in found
    )


@lowers("sort.default")
def _sort(g: Builder, x: Value, axis: int, descending: bool) -> tuple[Value, ...]:
    """TopK is stable."""
    found = g.ops("TopK", 2, x, [g.size(x, axis)], axis=axis, largest=descending)
    return tuple(g.with_shape_of(part, x) for part in found)


@lowers("sort.stable")
def _stable_sort(
    g: Builder, x: Value, stable: bool, dim: int, descending: bool
) -> tuple[Value, ...]:
    return _sort(g, x, dim, descending)


@lowers("argsort.default")
def _argsort(g: Builder, x: Value, axis: int, descending: bool) -> Value:
    return _sort(g, x, axis, descending)[1]


@lowers("argsort.stable")
def _stable_argsort(g: Builder, x: Value, stable: bool, dim: int, descending: bool) -> Value:
    return _sort(g, x, dim, descending)[1]
