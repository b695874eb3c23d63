"""Operators that only move elements."""

import itertools
import math
from dataclasses import replace
from typing import Any

import torch

from jitney.export.graph import sizes
from jitney.export.graph.builder import Builder
from jitney.export.graph.value import Int, Value
from jitney.export.lowerings.registry import lowers

END = 2**63 - 1
Tensors = list[Value] | Value


@lowers("view.default reshape _unsafe_view view_copy.default _reshape_alias")
def _reshape(g: Builder, x: Value, shape: list[Int], *_: Any) -> Value:
    return g.reshape(x, shape)


@lowers("view_as reshape_as")
def _reshape_as(g: Builder, x: Value, other: Value) -> Value:
    return g.reshape(x, g.sizes(other))


@lowers("flatten ravel")
def _flatten(g: Builder, x: Value, start: int = 0, end: int = -1) -> Value:
    if x.rank == 0:
        return g.reshape(x, [1])
    shape, start, end = g.sizes(x), start % x.rank, end % x.rank + 1
    merged = math.prod(shape[start:end]) if end - start < x.rank else -1
    return g.reshape(x, [*shape[:start], merged, *shape[end:]])


@lowers("unflatten")
def _unflatten(g: Builder, x: Value, axis: int, parts: list[Int]) -> Value:
    shape, axis = g.sizes(x), axis % x.rank
    rest = math.prod(part for part in parts if g.dim(part) is not None)
    if sum(g.dim(part) is None for part in parts) == 1:
        parts = [shape[axis] // rest if isinstance(p, int) and p < 0 else p for p in parts]
    return g.reshape(x, [*shape[:axis], *parts, *shape[axis + 1 :]])


@lowers("squeeze")
def _squeeze(g: Builder, x: Value, axes: int | list[int] | None = None) -> Value:
    asked = range(x.rank) if axes is None else [axes] if isinstance(axes, int) else axes
    ones = [axis for axis in asked if x.rank and g.decide(g.equal(g.size(x, axis), 1))]
    return g.op("Squeeze", x, ones) if ones else x


@lowers("unsqueeze")
def _unsqueeze(g: Builder, x: Value, axis: int) -> Value:
    return g.unsqueeze(x, axis)


@lowers("permute")
def _permute(g: Builder, x: Value, order: list[int]) -> Value:
    return g.permute(x, order)


@lowers("transpose swapaxes swapdims t mT")
def _transpose(g: Builder, x: Value, first: int = -2, second: int = -1) -> Value:
    order = list(range(x.rank))
    if x.rank > 1:
        order[first], order[second] = order[second], order[first]
    return g.permute(x, order)


@lowers("numpy_T")
def _reverse_axes(g: Builder, x: Value) -> Value:
    return g.permute(x, range(x.rank)[::-1])


@lowers("expand broadcast_to")
def _expand(g: Builder, x: Value, shape: list[Int]) -> Value:
    return g.expand(x, [size if g.dim(size) is not None else _magnitude(g, size) for size in shape])


def _magnitude(g: Builder, size: Int) -> Int:
    """A size of -1 in torch's expand keeps the input's size, as 1 does in ONNX's."""
    return abs(size) if isinstance(size, int) else g.op("Abs", size)


@lowers("expand_as")
def _expand_as(g: Builder, x: Value, other: Value) -> Value:
    return g.expand(x, g.sizes(other))


@lowers("broadcast_tensors")
def broadcast(g: Builder, tensors: list[Value]) -> list[Value]:
    whole = tensors[0]
    for other in tensors[1:]:
        whole = g.expand(whole, g.sizes(other))
    return [g.expand(x, g.sizes(whole)) for x in tensors]


@lowers("repeat tile")
def _repeat(g: Builder, x: Value, counts: list[Int]) -> Value:
    counts = [*[1] * (x.rank - len(counts)), *counts]
    x = g.unsqueeze(x, *range(len(counts) - x.rank))
    shape = [sizes.product(pair) for pair in zip(x.dims, map(g.dim, counts), strict=True)]
    return replace(g.op("Tile", x, counts), shape=sizes.name_unknowns(shape))


@lowers("slice.Tensor")
def _slice(g: Builder, x: Value, axis: int, start: Int | None, end: Int | None, step: Int) -> Value:
    start, end = 0 if start is None else start, END if end is None else end
    if g.dim(start) == 0 and g.dim(end) in (END, x.dims[axis]) and g.dim(step) == 1:
        return x
    return g.slice(x, axis, start, end, step)


@lowers("narrow narrow_copy")
def _narrow(g: Builder, x: Value, axis: int, start: Int, length: Int) -> Value:
    size = g.size(x, axis)
    if g.dim(start) is None:
        start = g.known(start + g.cast(start < 0, torch.int64) * size)
    g.require((start >= 0) & (start + length <= size), f"{g.location()} reaches past the end")
    return g.with_size(g.slice(x, axis, start, start + length), axis, length)


@lowers("select.int")
def _select(g: Builder, x: Value, axis: int, index: Int) -> Value:
    return g.op("Gather", x, g.index_within(index, g.size(x, axis), from_end=True), axis=axis)


def _pieces(g: Builder, x: Value, axis: int, lengths: list[Int]) -> list[Value]:
    if len(lengths) == 1:
        return [x]
    parts = g.ops("Split", len(lengths), x, lengths, axis=axis)
    shapes = ([*x.dims[:axis], g.dim(n), *x.dims[axis + 1 :]] for n in lengths)
    return [replace(p, shape=sizes.name_unknowns(s)) for p, s in zip(parts, shapes, strict=True)]


@lowers("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(g: Builder, x: Value, length: Int | list[Int], axis: int) -> Tensors:
    axis %= x.rank
    if isinstance(length, list):
        return _pieces(g, x, axis, length)
    size = g.size(x, axis)
    count = sizes.quotient(g.dim(size), g.dim(length))
    if isinstance(size, int) and isinstance(length, int):
        return _pieces(
            g, x, axis, [min(length, size - at) for at in range(0, size or 1, length or 1)]
        )
    if isinstance(count, int):
        return _pieces(g, x, axis, [length] * count)
    pieces = g.op("SplitToSequence", x, g.cast(length, torch.int64), axis=axis)
    return replace(pieces, shape=(*x.dims[:axis], None, *x.dims[axis + 1 :]))


@lowers("chunk unsafe_chunk")
def _chunk(g: Builder, x: Value, count: Int, axis: int) -> Tensors:
    size = g.size(x, axis)
    exact = sizes.quotient(g.dim(size), g.dim(count)) is not None
    length = g.known(size // count if exact else (size + count - 1) // count)
    if exact or not isinstance(length, Value) or isinstance(count, Value):
        return _split(g, x, length, axis)
    # A short axis gives fewer chunks, so that case needs a separate path.
    whole = len(g.result) - 1
    g.decide((size > length * whole) & (size <= length * (whole + 1)))
    return _pieces(g, x, axis % x.rank, [*[length] * whole, size - length * whole])


@lowers("unbind")
def _unbind(g: Builder, x: Value, axis: int) -> Tensors:
    axis %= x.rank
    if isinstance(size := g.size(x, axis), int):
        return [_select(g, x, axis, index) for index in range(size)]
    members = g.op("SplitToSequence", x, axis=axis, keepdims=0)
    return replace(members, shape=(*x.dims[:axis], *x.dims[axis + 1 :]))


def _from_sequence(g: Builder, members: Value, axis: int, new_axis: bool) -> Value:
    shape = list(members.dims)
    axis %= len(shape) + new_axis
    shape[axis : axis + (not new_axis)] = [None]
    joined = g.op("ConcatFromSequence", members, axis=axis, new_axis=new_axis)
    return replace(joined, shape=sizes.name_unknowns(shape))


@lowers("cat concat concatenate", sequences=True)
def cat(g: Builder, tensors: Tensors, axis: int) -> Value:
    if isinstance(tensors, Value):
        return _from_sequence(g, tensors, axis, False)
    # torch skips an empty tensor of one dimension, whatever the rank of the others.
    rank = max(x.rank for x in tensors)
    for x in tensors:
        if x.rank < rank:
            g.require(g.equal(g.size(x, 0), 0), f"{g.location()} is given tensors of several ranks")
    parts = [g.cast(x, g.dtype) for x in tensors if x.rank == rank]
    joined = g.op("Concat", *parts, axis=axis) if len(parts) > 1 else parts[0]
    lengths = [len(list(run)) for _, run in itertools.groupby(x.dims[axis] for x in parts)]
    if len(lengths) == 1 and not isinstance(parts[0].dims[axis], int):
        return g.with_size(joined, axis, g.size(parts[0], axis) * len(parts))
    return joined


@lowers("stack", sequences=True)
def _stack(g: Builder, tensors: Tensors, axis: int) -> Value:
    if isinstance(tensors, Value):
        return _from_sequence(g, tensors, axis, True)
    return cat(g, [g.unsqueeze(x, axis) for x in tensors], axis)


@lowers("roll")
def _roll(g: Builder, x: Value, shifts: list[Int], axes: list[int]) -> Value:
    if not axes:
        return g.reshape(_roll(g, g.reshape(x, [-1]), shifts, [0]), g.sizes(x))
    for shift, axis in zip(shifts, axes, strict=True):
        size = g.size(x, axis)
        order = (g.arange(size) - shift) % g.op("Max", g.cast(size, torch.int64), 1)
        x = g.with_shape_of(g.op("Gather", x, order, axis=axis), x)
    return x


@lowers("unfold")
def unfold(g: Builder, x: Value, axis: int, length: Int, step: Int) -> Value:
    axis %= x.rank
    last = g.size(x, axis) - length
    g.require(last >= 0, f"{g.location()} is given too few elements")
    windows = g.unsqueeze(g.arange(last // step + 1) * step, 1) + g.arange(length)
    return g.move(g.op("Gather", x, windows, axis=axis), axis + 1, -1)


@lowers("pad constant_pad_nd")
def _pad(g: Builder, x: Value, pads: list[Int], mode: Any = "constant", value: Any = None) -> Value:
    if not isinstance(mode, str):
        mode, value = "constant", mode
    pairs = [(0, 0)] * (x.rank - len(pads) // 2) + list(zip(pads[::2], pads[1::2], strict=True))[
        ::-1
    ]
    cropping = any(g.dim(amount) is None for amount in pads)
    if mode == "constant" or (mode != "circular" and not cropping):
        amounts = [pair[side] for side in (0, 1) for pair in pairs]
        fill = None if value is None else g.cast(value, x.dtype)
        return g.op("Pad", x, amounts, fill, mode={"replicate": "edge"}.get(mode, mode))
    for axis, (before, after) in enumerate(pairs):
        if g.dim(before) != 0 or g.dim(after) != 0:
            size = g.cast(g.size(x, axis), torch.int64)
            at = g.arange(size + before + after) - before
            mirrored = size - 1 - g.op("Abs", size - 1 - g.op("Abs", at))
            held = g.op("Min", g.op("Max", at, 0), size - 1)
            order = {"circular": at % size, "reflect": mirrored, "replicate": held}[mode]
            x = g.op("Gather", x, order, axis=axis)
    return x


for _prefix, _mode in {"reflection": "reflect", "replication": "replicate"}.items():
    lowers(" ".join(f"{_prefix}_pad{rank}d" for rank in (1, 2, 3)))(
        lambda g, x, pads, mode=_mode: _pad(g, x, pads, mode)
    )
