"""The packed format: plain tensors, the same on every CPU."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from jitney.quantization.grid import CHUNK, Grid, Rounded

VERSION = 1
BLOCK = 16  # Output channels in a block.
LINE = 4 * BLOCK  # Bytes in a line: four inputs for each channel of a block.
QUADS = CHUNK // 4


def as_matrix(weight: Tensor) -> Tensor:
    """Flattens a weight to one row per output channel, ordered by kernel row, kernel column, then
    input channel."""
    return weight.movedim(1, -1).flatten(1)


def as_weight(matrix: Tensor, shape: Sequence[int]) -> Tensor:
    return matrix.reshape(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def is_depthwise(shape: Sequence[int], groups: int) -> bool:
    return groups > 1 and groups == shape[0] and shape[1] == 1


def pack(rounded: Rounded, shape: Sequence[int], groups: int = 1) -> tuple[Tensor, Tensor]:
    """Returns the ``weight`` and ``scales`` arguments of the quantized operators."""
    if is_depthwise(shape, groups):
        flat = rounded.codes.T.flatten()
        tiles = F.pad(flat, (0, -len(flat) % (QUADS * LINE)))
        scales = _in_blocks(rounded.scales, 1)
    else:
        codes = F.pad(rounded.codes, (0, -rounded.codes.size(1) % CHUNK))
        tiles = _in_blocks(codes, groups).unflatten(2, (-1, 4)).transpose(1, 2)
        scales = _in_blocks(rounded.scales, groups)
    bits = rounded.grid.bits
    stored = (tiles.reshape(-1, QUADS, LINE).to(torch.int16) + 2 ** (bits - 1)).to(torch.uint8)
    lines = [
        (
            ((stored >> below) & (2**width - 1)).view(-1, width, 8 // width, LINE) << _shifts(width)
        ).sum(dim=2, dtype=torch.uint8)
        for width, below in planes(bits)
    ]
    return torch.cat(lines, dim=1), scales.transpose(1, 2).contiguous()


def unpack(
    weight: Tensor, scales: Tensor, grid: Grid, shape: Sequence[int], groups: int = 1
) -> Rounded:
    """The inverse of :func:`pack`."""
    stored = torch.zeros(len(weight), QUADS, LINE, dtype=torch.uint8)
    for width, below in planes(grid.bits):
        plane = weight[:, below : below + width, None] >> _shifts(width)
        stored |= (plane & (2**width - 1)).view(-1, QUADS, LINE) << below
    tiles = (stored.to(torch.int16) - 2 ** (grid.bits - 1)).to(torch.int8)
    outputs, fan_in = shape[0], math.prod(shape[1:])
    if is_depthwise(shape, groups):
        codes = tiles.flatten()[: outputs * fan_in].view(fan_in, outputs).T
        return Rounded(grid, codes, _from_blocks(scales.transpose(1, 2), outputs, 1))
    blocks = tiles.view(len(scales), -1, BLOCK, 4).transpose(1, 2).flatten(2)
    return Rounded(
        grid,
        _from_blocks(blocks, outputs, groups)[:, :fan_in],
        _from_blocks(scales.transpose(1, 2), outputs, groups),
    )


def planes(bits: int) -> list[tuple[int, int]]:
    """Splits a code into bit planes. Returns each plane's width and its offset, which counts both
    the lower bits and the earlier lines."""
    return [(width, bits & -(2 * width)) for width in (8, 4, 2, 1) if bits & width]


def _shifts(width: int) -> Tensor:
    return torch.arange(0, 8, width, dtype=torch.uint8).unsqueeze(1)


def _in_blocks(matrix: Tensor, groups: int) -> Tensor:
    """``[blocks, BLOCK, columns]``, where each convolution group begins a new block."""
    grouped = matrix.unflatten(0, (groups, -1))
    return F.pad(grouped, (0, 0, 0, -grouped.size(1) % BLOCK)).reshape(-1, BLOCK, matrix.size(1))


def _from_blocks(blocks: Tensor, outputs: int, groups: int) -> Tensor:
    return blocks.reshape(groups, -1, blocks.size(2))[:, : outputs // groups].flatten(0, 1)
