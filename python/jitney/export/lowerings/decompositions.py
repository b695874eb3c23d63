"""Operators that are easiest to write in terms of other operators. The export scripts each
function, and converts it instead of the operator."""

import torch
from torch import Tensor
from torch.nn import functional as F

from jitney.export.lowerings.registry import decomposes
from jitney.torchscript.attention import DECOMPOSITIONS

for _name, _function in DECOMPOSITIONS.items():
    decomposes(_name)(_function)


@decomposes("lstm_cell")
def _lstm_cell(
    x: Tensor, state: list[Tensor], w: Tensor, r: Tensor, b: Tensor | None, d: Tensor | None
) -> tuple[Tensor, Tensor]:
    i, f, candidate, o = (F.linear(x, w, b) + F.linear(state[0], r, d)).chunk(4, 1)
    c = f.sigmoid() * state[1] + i.sigmoid() * candidate.tanh()
    return o.sigmoid() * c.tanh(), c


@decomposes("gru_cell")
def _gru_cell(
    x: Tensor, h: Tensor, w: Tensor, r: Tensor, b: Tensor | None, d: Tensor | None
) -> Tensor:
    reset_x, keep_x, new_x = F.linear(x, w, b).chunk(3, 1)
    reset_h, keep_h, new_h = F.linear(h, r, d).chunk(3, 1)
    new = (new_x + (reset_x + reset_h).sigmoid() * new_h).tanh()
    return new + (keep_x + keep_h).sigmoid() * (h - new)


@decomposes("rnn_tanh_cell")
def _tanh_cell(
    x: Tensor, h: Tensor, w: Tensor, r: Tensor, b: Tensor | None, d: Tensor | None
) -> Tensor:
    return (F.linear(x, w, b) + F.linear(h, r, d)).tanh()


@decomposes("rnn_relu_cell")
def _relu_cell(
    x: Tensor, h: Tensor, w: Tensor, r: Tensor, b: Tensor | None, d: Tensor | None
) -> Tensor:
    return (F.linear(x, w, b) + F.linear(h, r, d)).relu()


@decomposes("_nested_tensor_from_mask_left_aligned")
def _left_aligned(x: Tensor, mask: Tensor) -> bool:
    return not bool((mask[:, 1:] & ~mask[:, :-1]).any())


@decomposes("equal")
def _equal(a: Tensor, b: Tensor) -> bool:
    return a.size() == b.size() and bool((a == b).all())


@decomposes("cosine_similarity")
def _cosine_similarity(a: Tensor, b: Tensor, axis: int, eps: float) -> Tensor:
    a, b = torch.broadcast_tensors(a, b)
    return (F.normalize(a, 2.0, axis, eps) * F.normalize(b, 2.0, axis, eps)).sum(axis)


@decomposes("cdist _cdist_forward")
def _cdist(a: Tensor, b: Tensor, order: float) -> Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), order, -1)


@decomposes("meshgrid.indexing")
def _meshgrid(axes: list[Tensor], indexing: str) -> list[Tensor]:
    grids: list[Tensor] = []
    for index in range(len(axes)):
        shape = [1 for _ in axes]
        swapped = indexing == "xy" and len(axes) > 1 and index < 2
        shape[1 - index if swapped else index] = -1
        grids.append(axes[index].reshape(shape))
    return torch.broadcast_tensors(grids)


@decomposes("meshgrid.default")
def _plain_meshgrid(axes: list[Tensor]) -> list[Tensor]:
    return _meshgrid(axes, "ij")


@decomposes("searchsorted.Tensor")
def _searchsorted(
    edges: Tensor, x: Tensor, narrow: bool, right: bool, side: str | None, sorter: Tensor | None
) -> Tensor:
    if sorter is not None:
        edges = edges.gather(-1, sorter)
    rows, values = edges.unsqueeze(-2) if edges.dim() > 1 else edges, x.unsqueeze(-1)
    if side is not None:
        right = side == "right"
    return (
        (~(rows > values if right else rows >= values))
        .sum(-1)
        .to(torch.int32 if narrow else torch.int64)
    )


@decomposes("bucketize.Tensor")
def _bucketize(x: Tensor, edges: Tensor, narrow: bool, right: bool) -> Tensor:
    return _searchsorted(edges, x, narrow, right, None, None)


@decomposes("kthvalue.default")
def _kthvalue(x: Tensor, k: int, axis: int, keep: bool) -> tuple[Tensor, Tensor]:
    values, indices = x.sort(axis)
    if keep:
        return values.narrow(axis, k - 1, 1), indices.narrow(axis, k - 1, 1)
    return values.select(axis, k - 1), indices.select(axis, k - 1)


@decomposes("median.dim")
def _median(x: Tensor, axis: int, keep: bool) -> tuple[Tensor, Tensor]:
    values, indices = _kthvalue(x, (x.size(axis) + 1) // 2, axis, keep)
    # torch's median is NaN if any element is, and so is its maximum.
    largest, position = x.max(axis, keep)
    has_nan = largest != largest
    return torch.where(has_nan, largest, values), torch.where(has_nan, position, indices)


@decomposes("median.default")
def _median_of_all(x: Tensor) -> Tensor:
    return _median(x.flatten(), 0, False)[0]


@decomposes("pixel_shuffle")
def _pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    blocks = x.unflatten(-3, [-1, factor, factor]).movedim([-4, -3], [-3, -1])
    return blocks.flatten(-2).flatten(-3, -2)


@decomposes("pixel_unshuffle")
def _pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    # torch returns an empty input with its shape unchanged.
    assert x.numel() > 0, "pixel_unshuffle is given an empty tensor"
    blocks = x.unflatten(-2, [-1, factor]).unflatten(-1, [-1, factor])
    return blocks.movedim([-3, -1], [-4, -3]).flatten(-5, -3)


@decomposes("movedim.intlist moveaxis.intlist")
def _move_axes(x: Tensor, sources: list[int], targets: list[int]) -> Tensor:
    moved = [axis % x.dim() for axis in sources]
    indices = [axis % x.dim() for axis in targets]
    order: list[int] = []
    for axis in range(x.dim()):
        if axis not in moved:
            order.append(axis)
    for position in range(x.dim()):
        if position in indices:
            order.insert(position, moved[indices.index(position)])
    return x.permute(order)


@decomposes("movedim.int moveaxis.int")
def _move_axis(x: Tensor, source: int, target: int) -> Tensor:
    return _move_axes(x, [source], [target])


@decomposes("affine_grid_generator")
def _affine_grid(theta: Tensor, size: list[int], corners: bool) -> Tensor:
    steps: list[Tensor] = []
    for length in size[2:]:
        at = 2 * torch.arange(length, dtype=theta.dtype) - (length - 1)
        steps.append(at / (max(length - 1, 1) if corners else length))
    axes = _meshgrid(steps, "ij")
    points = torch.stack(axes[::-1] + [torch.ones_like(axes[0])], -1)  # noqa: RUF005
    return (points.flatten(0, -2) @ theta.transpose(1, 2)).unflatten(1, size[2:])


@decomposes("take_along_dim")
def _take_along(x: Tensor, index: Tensor, axis: int | None) -> Tensor:
    if axis is None:
        return x.flatten()[index.flatten()]
    rows, wanted = x.movedim(axis, -1), index.movedim(axis, -1)
    shared = list(torch.broadcast_tensors(rows[..., :1], wanted[..., :1])[0].shape[:-1])
    rows, wanted = rows.expand(shared + [-1]), wanted.expand(shared + [-1])  # noqa: RUF005
    return rows.gather(-1, wanted % rows.size(-1)).movedim(-1, axis)


@decomposes("isin.Tensor_Tensor")
def _isin(x: Tensor, members: Tensor, unique: bool, invert: bool) -> Tensor:
    return (x.unsqueeze(-1) == members.flatten()).any(-1) != invert


@decomposes("hypot")
def _hypot(a: Tensor, b: Tensor) -> Tensor:
    return (a.double() ** 2 + b.double() ** 2).sqrt().to(torch.result_type(a, b))


@decomposes("copysign.Tensor")
def _copysign(size: Tensor, sign: Tensor) -> Tensor:
    return torch.where((sign < 0) | (1 / sign < 0), -size.abs(), size.abs())


@decomposes("fmax")
def _fmax(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a >= b) | (b != b), a, b)


@decomposes("fmin")
def _fmin(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a <= b) | (b != b), a, b)


def _running_best(x: Tensor, axis: int, sign: int) -> tuple[Tensor, Tensor]:
    rows = x.movedim(axis, 0)
    best, position = rows[0], torch.zeros_like(rows[0], dtype=torch.int64)
    values: list[Tensor] = []
    indices: list[Tensor] = []
    for index in range(rows.size(0)):
        better = rows[index] >= best if sign > 0 else rows[index] <= best
        better = better | (rows[index] != rows[index])  # A NaN spreads to all later positions.
        best, position = (
            torch.where(better, rows[index], best),
            torch.where(better, index, position),
        )
        values.append(best)
        indices.append(position)
    return torch.stack(values, axis), torch.stack(indices, axis)


@decomposes("cummax.default")
def _cummax(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    return _running_best(x, axis, 1)


@decomposes("cummin.default")
def _cummin(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    return _running_best(x, axis, -1)


@decomposes("index_reduce")
def _index_reduce(
    x: Tensor, axis: int, index: Tensor, source: Tensor, reduce: str, own: bool
) -> Tensor:
    indices = index.view([-1] + [1] * (x.dim() - 1)).movedim(0, axis).expand_as(source)
    return x.scatter_reduce(axis, indices, source, reduce, include_self=own)


@decomposes("bincount")
def _bincount(x: Tensor, weights: Tensor | None, least: int) -> Tensor:
    count = int(torch.cat([x.long() + 1, torch.full([1], least)]).max())
    amounts = torch.ones_like(x, dtype=torch.int64) if weights is None else weights
    return amounts.new_zeros([count]).index_add(0, x.long(), amounts)


@decomposes("max_unpool2d")
def _max_unpool(x: Tensor, indices: Tensor, size: list[int]) -> Tensor:
    flat = x.new_zeros(list(x.shape[:-2]) + [size[0] * size[1]])  # noqa: RUF005
    return flat.scatter(-1, indices.flatten(-2), x.flatten(-2)).unflatten(-1, size)


@decomposes("fill_diagonal")
def _fill_diagonal(x: Tensor, value: float, wrap: bool) -> Tensor:
    rows = torch.arange(x.size(0)).unsqueeze(1)
    return x.masked_fill(
        (rows % (x.size(1) + 1) if wrap else rows) == torch.arange(x.size(1)), value
    )


@decomposes("tensordot")
def _tensordot(a: Tensor, b: Tensor, a_axes: list[int], b_axes: list[int]) -> Tensor:
    count = len(a_axes)
    left = _move_axes(a, a_axes, [a.dim() - count + i for i in range(count)])
    right = _move_axes(b, b_axes, [i for i in range(count)])  # noqa: C416
    contracted = 1
    for size in right.shape[:count]:
        contracted *= size
    product = left.reshape(-1, contracted) @ right.reshape(contracted, -1)
    return product.reshape(list(left.shape[: a.dim() - count]) + list(right.shape[count:]))
