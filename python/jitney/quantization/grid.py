"""Fits weights to a symmetric grid: ``weight = scale * code``, with codes from -H to H."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from jitney.errors import Error

Bits = int | Literal["ternary"]
GroupSize = int | Literal["auto"] | None

#: Groups are multiples of this many inputs.
CHUNK = 32


@dataclass(frozen=True)
class Grid:
    bits: int
    #: Inputs that share a scale; ``None`` for all of an output channel's.
    group_size: int | None

    @staticmethod
    def choose(bits: Bits, group_size: GroupSize = "auto") -> "Grid":
        if bits != "ternary" and (type(bits) is not int or not 2 <= bits <= 8):
            raise Error(f"bits is {bits!r}; use 2 to 8, or 'ternary'")
        if group_size == "auto":
            group_size = None if bits in ("ternary", 8) else 32 if bits <= 4 else 128  # type: ignore[operator]
        check_group("group_size", group_size)
        return Grid(2 if bits == "ternary" else bits, group_size)

    @property
    def highest(self) -> int:
        return int(2 ** (self.bits - 1) - 1)


def check_group(name: str, size: object) -> None:
    if size is not None and (type(size) is not int or size < 1 or size % CHUNK):
        raise Error(f"{name} is {size!r}; use None or a positive multiple of {CHUNK}")


@dataclass(frozen=True)
class Rounded:
    """A weight on a grid, as a matrix with one row per output channel."""

    grid: Grid
    codes: Tensor  # int8 [outputs, depth]
    scales: Tensor  # float32 [outputs, groups]

    def values(self) -> Tensor:
        depth = self.codes.size(1)
        scales = self.scales.repeat_interleave(self.grid.group_size or depth, dim=1)
        return self.codes * scales[:, :depth]


def round_to_grid(matrix: Tensor, grid: Grid) -> Rounded:
    """Rounds each weight to its nearest code, under the scales with the least squared error."""
    outputs, depth = matrix.shape
    size = min(grid.group_size or depth, depth)
    groups = F.pad(matrix.float(), (0, -depth % size)).reshape(-1, size)
    # In parts that stay in the cache, since each is passed over many times.
    scales = torch.cat([fit_scales(part, grid) for part in groups.split(2**17 // size + 1)])
    codes = nearest_codes(groups, scales, grid).view(outputs, -1)[:, :depth]
    return Rounded(grid, codes.to(torch.int8), scales.view(outputs, -1))


def nearest_codes(values: Tensor, scales: Tensor, grid: Grid) -> Tensor:
    return (
        (values / torch.where(scales == 0, 1, scales)).round_().clamp_(-grid.highest, grid.highest)
    )


def fit_scales(groups: Tensor, grid: Grid) -> Tensor:
    """One scale for each row, as ``[rows, 1]``. A coarse grid gains by clipping its outliers."""
    widest = groups.abs().amax(dim=1, keepdim=True) / grid.highest
    if grid.bits >= 7:
        return widest
    best, best_gain = widest, torch.zeros_like(widest)
    least = {2: 0.15, 3: 0.4, 4: 0.6}.get(grid.bits, 0.8)
    for shrink in torch.logspace(0, 1, 12, base=least).tolist():
        codes = nearest_codes(groups, widest * shrink, grid)
        product = (codes * groups).sum(dim=1, keepdim=True)
        fitted = product / codes.square().sum(dim=1, keepdim=True).clamp_(min=1)
        gain = fitted * product  # What this takes off the sum of squares.
        best = torch.where(gain > best_gain, fitted, best)
        best_gain = torch.maximum(gain, best_gain)
    return best
