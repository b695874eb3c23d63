"""Copies and compiles a user's module without changing it."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

M = TypeVar("M", bound=torch.nn.Module)


def copy_module(module: M) -> M:
    # deepcopy refuses the computed weights that weight_norm and pruning keep as attributes.
    computed = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    with torch.no_grad():
        return copy.deepcopy(module, computed)


@contextmanager
def quiet_torchscript() -> Iterator[None]:
    """Hides TorchScript's deprecation and tracer warnings. jitney checks a trace itself."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=r"`torch\.jit\.")
        warnings.filterwarnings("ignore", category=torch.jit.TracerWarning)
        yield
