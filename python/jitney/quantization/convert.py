"""Quantizes a Python module."""

from dataclasses import replace

import torch
from torch import nn

from jitney._modules import copy_module
from jitney.errors import Error
from jitney.quantization import packing
from jitney.quantization.grid import Bits, Grid, GroupSize, check_group, round_to_grid
from jitney.quantization.packed import PackedConv2d, PackedLinear

# These read their layers' weights themselves.
_OPAQUE = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


def quantize(
    module: nn.Module,
    bits: Bits = 8,
    *,
    group_size: GroupSize = "auto",
    activation_group: int | None = 128,
) -> nn.Module:
    """A copy of ``module``, in eval mode, whose linear and convolution layers are packed."""
    grid = Grid.choose(bits, group_size)
    check_group("activation_group", activation_group)
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise Error("quantize takes a Python nn.Module; pass the model before it is scripted")

    def convert(layer: nn.Module) -> nn.Module:
        if type(layer) is nn.Linear:
            rounded = round_to_grid(layer.weight.detach(), grid)
            return PackedLinear(rounded, layer.bias, activation_group)
        if type(layer) is nn.Conv2d:
            depthwise = packing.is_depthwise(layer.weight.shape, layer.groups)
            matrix = packing.as_matrix(layer.weight.detach())
            rounded = round_to_grid(matrix, replace(grid, group_size=None) if depthwise else grid)
            return PackedConv2d(rounded, layer, layer.bias, activation_group)
        if not isinstance(layer, _OPAQUE):
            for name, child in layer.named_children():
                setattr(layer, name, convert(child))
        return layer

    return convert(copy_module(module)).eval()
