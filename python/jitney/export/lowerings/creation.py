"""Operators that make a tensor from sizes and numbers. Memory that torch leaves unset is zero."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from jitney.export.graph.builder import Builder
from jitney.export.graph.dtypes import dtype_of
from jitney.export.graph.value import Int, Number, Value
from jitney.export.lowerings.registry import lowers


@lowers("full")
def _full(g: Builder, size: list[Int], value: Number) -> Value:
    return g.full(size, value, g.dtype)


@lowers("new_full")
def _new_full(g: Builder, x: Value, size: list[Int], value: Number) -> Value:
    return _full(g, size, value)


@lowers("full_like fill")
def _full_like(g: Builder, x: Value, value: Number) -> Value:
    return _full(g, g.sizes(x), value)


def _filled(value: int) -> list[Callable[..., Value]]:
    return [
        lambda g, size, *_: _full(g, size, value),
        lambda g, x, size, *_: _full(g, size, value),
        lambda g, x: _full_like(g, x, value),
    ]


for _names, _value in {
    (
        "zeros empty empty_strided",
        "new_zeros new_empty new_empty_strided",
        "zeros_like empty_like zero",
    ): 0,
    ("ones", "new_ones", "ones_like"): 1,
}.items():
    for _name, _lowering in zip(_names, _filled(_value), strict=True):
        lowers(_name)(_lowering)


@lowers("copy")
def _copy(g: Builder, x: Value, source: Number, *_: Any) -> Value:
    value = g.cast(source, x.dtype)
    if value.rank > x.rank:
        value = g.reshape(value, g.sizes(value)[value.rank - x.rank :])
    return g.expand(value, g.sizes(x))


@lowers("tensor as_tensor scalar_tensor", sequences=True)
def _tensor(g: Builder, data: Number | list[Any], *_: Any) -> Value:
    if not isinstance(data, list):
        return g.cast(data, g.dtype)
    return g.reshape(g.vector(tree_leaves(data), g.dtype), list(g.result.shape))


@lowers("arange")
def _arange(g: Builder, *bounds: Number) -> Value:
    start, end, step = (0, *bounds, 1)[:3] if len(bounds) == 1 else (*bounds, 1)[:3]
    if not any(dtype_of(bound).is_floating_point for bound in (start, end, step)):
        return g.op("Range", *(g.cast(bound, torch.int64) for bound in (start, end, step)))
    # ONNX's Range adds the step repeatedly, so rounding errors accumulate.
    first, last, stride = (g.cast(bound, torch.float64) for bound in (start, end, step))
    count = g.cast(g.op("Ceil", (last - first) / stride), torch.int64)
    return first + g.cast(g.arange(count), torch.float64) * stride


@lowers("linspace")
def _linspace(g: Builder, start: Number, end: Number, steps: Int) -> Value:
    first, last = g.cast(start, torch.float64), g.cast(end, torch.float64)
    gaps = g.op("Max", g.cast(steps, torch.float64) - 1, 1)
    return first + g.cast(g.arange(steps), torch.float64) * (last - first) / gaps


@lowers("eye")
def _eye(g: Builder, rows: Int, columns: Int | None = None) -> Value:
    return g.equal(g.unsqueeze(g.arange(rows), 1), g.arange(rows if columns is None else columns))
