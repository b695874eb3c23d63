"""Keeps optimisers from pushing a ternary layer's threshold past nearly all its weights.

The threshold's gradient reflects only that a higher threshold raises the scale, and ignores the
weights that it zeroes. Plain SGD barely moves the threshold, because that gradient is clamped.
Adaptive optimisers such as Adam undo the clamp, and would soon zero the whole layer. So no step may
raise the threshold above the weights' standard deviation.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

_layers: weakref.WeakSet[Any] = weakref.WeakSet()
_ceilings: weakref.WeakKeyDictionary[Any, list[tuple[Tensor, Tensor]]] = weakref.WeakKeyDictionary()


def guard(layer: Any) -> None:
    """Bounds ``layer.delta_th`` after every optimiser step, for as long as the layer lives."""
    _install_hooks()
    _layers.add(layer)


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


@torch.no_grad()
def _before_step(optimizer: Any, *arguments: Any) -> None:
    stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    _ceilings[optimizer] = [
        (layer.delta_th, layer.delta_th.abs().maximum(layer.weight.std(correction=0)))
        for layer in _layers
        if id(layer.delta_th) in stepped
    ]


@torch.no_grad()
def _after_step(optimizer: Any, *arguments: Any) -> None:
    for threshold, ceiling in _ceilings.pop(optimizer, []):
        threshold.clamp_(-ceiling, ceiling)
