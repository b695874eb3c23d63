"""The nested tensors that ``nn.TransformerEncoder`` makes of a padded batch. They stay padded."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from jitney.export.script.heap import List, Tensor
from jitney.export.script.operators import Operator

if TYPE_CHECKING:
    from jitney.export.script.interpreter import Interpreter

OPERATORS = {
    "aten::_nested_tensor_from_mask",
    "aten::_transformer_encoder_layer_fwd",
    "aten::to_padded_tensor",
}


def call(vm: Interpreter, about: Operator, given: list[Any]) -> Tensor | None:
    """None if the operator has no nested tensor to deal with."""
    value = vm.heap.read(given[0])
    dense, padding = Tensor(replace(value, padding=None)), value.padding
    if about.name == "aten::_nested_tensor_from_mask":
        # torch keeps as many leading steps as the mask has ones, wherever they are.
        padding = vm.calls.routes.follow(_beyond_lengths, [given[1]])[0]
    elif padding is None:
        return None
    elif about.name == "aten::to_padded_tensor":
        size = List(()) if given[2] is None else given[2]
        result: Tensor = vm.calls.routes.follow(_fill, [dense, padding, given[1], size])[0]
        return result
    else:
        dense = vm.calls.call(about.op, [dense, *given[1:-2], padding, 1])
    return Tensor(replace(vm.heap.read(dense), padding=padding))


def _beyond_lengths(mask: torch.Tensor) -> torch.Tensor:
    return torch.arange(mask.size(1)) >= mask.long().sum(1, keepdim=True)


def _fill(x: torch.Tensor, padding: torch.Tensor, value: float, size: list[int]) -> torch.Tensor:
    filled = x.masked_fill(padding.unsqueeze(2), value)
    return filled[:, : size[1] if len(size) > 0 else int((~padding).long().sum(1).max())]
