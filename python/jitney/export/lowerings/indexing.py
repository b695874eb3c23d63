"""Operators that read or write at positions that a tensor gives."""

import math
from typing import Any

import torch

from jitney.export.graph.builder import Builder
from jitney.export.graph.value import Int, Number, Value
from jitney.export.lowerings.registry import lowers
from jitney.export.lowerings.shapes import broadcast


@lowers("embedding")
def _embedding(g: Builder, weight: Value, index: Value, *_: Any) -> Value:
    return g.op("Gather", weight, g.index_within(index, g.size(weight, 0)))


@lowers("index_select")
def _index_select(g: Builder, x: Value, axis: int, index: Value) -> Value:
    index = g.index_within(index, g.size(x, axis))
    return g.op("Gather", x, g.reshape(index, g.sizes(index) or [1]), axis=axis)


@lowers("gather")
def _gather(g: Builder, x: Value, axis: int, index: Value) -> Value:
    if 0 in index.dims:
        return g.full(g.sizes(index), 0, x.dtype)
    return g.op("GatherElements", x, g.index_within(index, g.size(x, axis)), axis=axis)


@lowers("one_hot")
def _one_hot(g: Builder, index: Value, classes: Int) -> Value:
    if g.decide(classes < 0):
        classes = g.op("ReduceMax", index, keepdims=0) + 1
    return g.equal(g.unsqueeze(g.index_within(index, classes), -1), g.arange(classes))


def _positions(g: Builder, mask: Value) -> list[Value]:
    found = g.op("NonZero", g.cast(mask, torch.bool))
    return [g.op("Gather", found, axis) for axis in range(mask.rank)]


@lowers("nonzero_numpy where.default")
def _nonzero_numpy(g: Builder, x: Value) -> list[Value]:
    return _positions(g, x)


class _Selection:
    """NumPy's advanced indexing of ``x``."""

    def __init__(self, g: Builder, x: Value, indices: list[Value | None]) -> None:
        by_axis: list[Value | None] = []
        for index in indices:
            if index is None:
                by_axis.append(None)
                continue
            if index.dtype not in (torch.bool, torch.uint8):
                by_axis.append(g.index_within(index, g.size(x, len(by_axis)), from_end=True))
                continue
            for size, axis in zip(g.sizes(index), range(len(by_axis), x.rank), strict=False):
                g.require(
                    g.equal(size, g.size(x, axis)),
                    f"{g.location()}: the mask's shape does not match the tensor's",
                )
            by_axis += _positions(g, index)
        self.axes = [axis for axis, index in enumerate(by_axis) if index is not None]
        self.indices = broadcast(g, [index for index in by_axis if index is not None])
        #: The permutation that brings the indexed axes to the front.
        self.order = self.axes + [axis for axis in range(x.rank) if axis not in self.axes]
        # In the result, the indices' dimensions replace the indexed axes if those are adjacent, and
        # otherwise come first.
        adjacent = self.axes[-1] - self.axes[0] + 1 == len(self.axes)
        before, index_rank = self.axes[0] if adjacent else 0, self.indices[0].rank
        rank = index_rank + x.rank - len(self.axes)
        #: The permutation from GatherND's result, with the indices' dimensions first, to torch's.
        self.layout = [
            *range(index_rank, index_rank + before),
            *range(index_rank),
            *range(index_rank + before, rank),
        ]
        self.stacked = g.op("Concat", *(g.unsqueeze(index, -1) for index in self.indices), axis=-1)


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


@lowers("index.Tensor index.Tensor_hacked_twin _unsafe_index")
def _index(g: Builder, x: Value, indices: list[Value | None]) -> Value:
    chosen = _Selection(g, x, indices)
    if len(chosen.axes) == 1:
        return g.op("Gather", x, chosen.indices[0], axis=chosen.axes[0])
    return g.permute(g.op("GatherND", g.permute(x, chosen.order), chosen.stacked), chosen.layout)


@lowers("masked_select")
def _masked_select(g: Builder, x: Value, mask: Value) -> Value:
    x, mask = (g.reshape(part, [-1]) for part in broadcast(g, [x, mask]))
    return _index(g, x, [mask])


@lowers("index_put _index_put_impl _unsafe_index_put")
def _index_put(
    g: Builder, x: Value, indices: list[Value | None], values: Value, accumulate: bool, *_: Any
) -> Value:
    values = g.cast(values, x.dtype)
    *skipped, mask = indices
    only_mask = (
        mask is not None and mask.dtype == torch.bool and not any(i is not None for i in skipped)
    )
    if only_mask and mask is not None and set(values.dims) <= {1} and not accumulate:
        wide = g.unsqueeze(mask, *range(mask.rank, x.rank - len(skipped)))
        return g.with_shape_of(g.choose(wide, g.reshape(values, []), x), x)

    chosen = _Selection(g, x, indices)
    front = g.permute(x, chosen.order)
    indexed, rest = g.sizes(front)[: len(chosen.axes)], g.sizes(front)[len(chosen.axes) :]
    shape = [*g.sizes(chosen.indices[0]), *rest]
    if values.rank > len(shape):
        values = g.reshape(values, g.sizes(values)[values.rank - len(shape) :])
    values = g.expand(values, [shape[axis] for axis in chosen.layout])
    values = g.permute(values, _inverse(chosen.layout))
    # ScatterND works in parallel, so repeated positions would race. ScatterElements goes in order.
    total, count = math.prod(indexed), math.prod(g.sizes(chosen.indices[0]))
    rows = g.op("GatherND", g.reshape(g.arange(total), indexed), chosen.stacked)
    rows = g.expand(g.reshape(rows, [count, *[1] * len(rest)]), [count, *rest])
    flat, updates = g.reshape(front, [total, *rest]), g.reshape(values, [count, *rest])
    written = g.op("ScatterElements", flat, rows, updates, reduction="add" if accumulate else None)
    return g.permute(g.reshape(written, g.sizes(front)), _inverse(chosen.order))


def _along(g: Builder, x: Value, axis: int, index: Value) -> list[Value | None]:
    return [*[None] * (axis % x.rank), g.reshape(g.index_within(index, g.size(x, axis)), [-1])]


@lowers("index_add")
def _index_add(
    g: Builder, x: Value, axis: int, index: Value, source: Value, alpha: Number = 1
) -> Value:
    return _index_put(g, x, _along(g, x, axis, index), source * g.cast(alpha, source.dtype), True)


@lowers("index_copy")
def _index_copy(g: Builder, x: Value, axis: int, index: Value, source: Value) -> Value:
    return _index_put(g, x, _along(g, x, axis, index), source, False)


@lowers("index_fill")
def _index_fill(g: Builder, x: Value, axis: int, index: Value, value: Number) -> Value:
    indices = [*[None] * (axis % x.rank), g.reshape(index, [-1])]
    return _index_put(g, x, indices, g.cast(value, x.dtype), False)


@lowers("scatter")
def _scatter(
    g: Builder, x: Value, axis: int, index: Value, source: Number, reduce: str | None = None
) -> Value:
    updates = g.cast(source, x.dtype)
    if updates.rank == 0:
        updates = g.expand(updates, g.sizes(index))
    elif updates.shape != index.shape:  # torch allows a source that is larger than the index.
        updates = g.op("Slice", updates, [0] * index.rank, g.sizes(index))
    reduction = {"multiply": "mul"}.get(reduce or "", reduce)
    index = g.index_within(index, g.size(x, axis))
    return g.op("ScatterElements", x, index, updates, axis=axis, reduction=reduction)


@lowers("scatter_add")
def _scatter_add(g: Builder, x: Value, axis: int, index: Value, source: Value) -> Value:
    return _scatter(g, x, axis, index, source, "add")


@lowers("scatter_reduce")
def _scatter_reduce(
    g: Builder,
    x: Value,
    axis: int,
    index: Value,
    source: Value,
    reduce: str,
    include_self: bool = True,
) -> Value:
    info = (torch.finfo if x.dtype.is_floating_point else torch.iinfo)(x.dtype)
    low, high = (-math.inf, math.inf) if x.dtype.is_floating_point else (info.min, info.max)
    reduction, neutral = {
        "sum": ("add", 0),
        "mean": ("add", 0),
        "prod": ("mul", 1),
        "amax": ("max", low),
        "amin": ("min", high),
    }[reduce]
    start = x if include_self else _scatter(g, x, axis, index, neutral)
    result = _scatter(g, start, axis, index, source, reduction)
    if reduce != "mean":
        return result
    counts = _scatter(g, g.full(g.sizes(x), int(include_self), x.dtype), axis, index, 1, "add")
    counts = g.op("Max", counts, 1)
    return result / counts if x.dtype.is_floating_point else result // counts


@lowers("repeat_interleave.self_int")
def _repeat_each(
    g: Builder, x: Value, count: Int, axis: int | None, output_size: Any = None
) -> Value:
    x, axis = (g.reshape(x, [-1]), 0) if axis is None else (x, axis)
    return g.op("Gather", x, g.arange(g.size(x, axis) * count) // count, axis=axis)


@lowers("repeat_interleave.self_Tensor")
def _repeat_by(
    g: Builder, x: Value, counts: Value, axis: int | None, output_size: Any = None
) -> Value:
    x, axis = (g.reshape(x, [-1]), 0) if axis is None else (x, axis)
    counts = g.expand(g.cast(counts, torch.int64), [g.size(x, axis)])
    total = g.op("ReduceSum", counts, keepdims=0)
    starts = g.op("CumSum", counts, g.constant(0), exclusive=1)
    return g.op("Gather", x, _runs(g, starts, total), axis=axis)


def _runs(g: Builder, starts: Value, total: Int) -> Value:
    """For each position below ``total``, the index of the last segment that starts at or before
    it."""
    ones, marks = g.full(g.sizes(starts), 1, torch.int64), g.full([total + 1], 0, torch.int64)
    marks = g.op("ScatterElements", marks, starts, ones, reduction="add")
    return g.with_size(g.slice(g.op("CumSum", marks, g.constant(0)), 0, 0, -1), 0, total) - 1


@lowers("embedding_bag _embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    g: Builder,
    weight: Value,
    index: Value,
    offsets: Value,
    _: bool,
    mode: int,
    sparse: bool,
    factors: Value | None,
    with_end: bool,
    padding: int | None = None,
) -> tuple[Value | None, ...]:
    offsets, total = g.cast(offsets, torch.int64), g.size(index, 0)
    steps = g.vector([offsets, total]) - g.vector([0, offsets])
    g.require(
        g.op("ReduceMin", steps, keepdims=0) >= 0, f"{g.location()}: the offsets must not decrease"
    )
    bags = _runs(g, offsets, total)
    # Rows that belong to no bag go to an extra bag, which is dropped at the end.
    count = g.size(offsets, 0) - int(with_end)
    if padding is not None:
        bags = g.op(
            "Where", g.equal(index, padding % g.size(weight, 0)), g.cast(count, torch.int64), bags
        )
    rows = _embedding(g, weight, index)
    rows = rows if factors is None else rows * g.unsqueeze(factors, 1)
    places = g.expand(g.unsqueeze(bags, 1), g.sizes(rows))
    empty = g.full([count + 1, g.size(weight, 1)], 0, weight.dtype)
    reduced = _scatter_reduce(g, empty, 0, places, rows, ("sum", "mean", "amax")[mode], False)
    return g.with_size(g.slice(reduced, 0, 0, count), 0, count), None, None, None
