"""The nested tensors that ``nn.TransformerEncoder`` makes from a padded batch. The export keeps
them padded, with a mask."""

from dataclasses import replace
from typing import Any

import torch

from jitney.export.script.context import Context
from jitney.export.script.heap import List, Tensor
from jitney.export.script.operators import OperatorInfo

OPERATORS = {
    "aten::_nested_tensor_from_mask",
    "aten::_transformer_encoder_layer_fwd",
    "aten::to_padded_tensor",
}


def call(vm: Context, info: OperatorInfo, given: list[Any]) -> Tensor | None:
    """Converts one of ``OPERATORS``. Returns None if no nested tensor is involved."""
    value = vm.heap.read(given[0])
    dense, padding = Tensor(replace(value, padding=None)), value.padding
    if info.name == "aten::_nested_tensor_from_mask":
        # torch keeps as many leading steps as the mask has ones, wherever the ones are.
        padding = vm.call_scripted(_beyond_lengths, [given[1]])[0]
    elif padding is None:
        return None
    elif info.name == "aten::to_padded_tensor":
        size = List(()) if given[2] is None else given[2]
        result: Tensor = vm.call_scripted(_fill, [dense, padding, given[1], size])[0]
        return result
    else:
        dense = vm.call(info.op, [dense, *given[1:-2], padding, 1])
    return Tensor(replace(vm.heap.read(dense), padding=padding))


def _beyond_lengths(mask: torch.Tensor) -> torch.Tensor:
    return torch.arange(mask.size(1)) >= mask.long().sum(1, keepdim=True)


def _fill(x: torch.Tensor, padding: torch.Tensor, value: float, size: list[int]) -> torch.Tensor:
    filled = x.masked_fill(padding.unsqueeze(2), value)
    return filled[:, : size[1] if len(size) > 0 else int((~padding).long().sum(1).max())]
