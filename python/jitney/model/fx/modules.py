"""Compiles statements into a TorchScript module, and hands that to the runtime as a file."""

import math
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch._jit_internal import createResolutionCallbackFromEnv
from torch.jit._recursive import create_script_module

from jitney.model.fx.statements import Statements, Unscriptable


def script_module(
    parameters: list[str], body: Statements, classes: Mapping[str, type] | None = None
) -> Any:
    """A module whose ``forward`` has these parameters and this body. It shares the weights."""
    root = torch.nn.Module()
    for path, tensor in body.weights.items():
        owner, (*names, last) = root, path.split(".")
        for name in names:
            owner = owner._modules.setdefault(name, torch.nn.Module())  # type: ignore[assignment]
        if isinstance(tensor, torch.nn.Parameter):
            owner._parameters[last] = torch.nn.Parameter(tensor.detach(), requires_grad=False)
        else:
            owner._buffers[last] = tensor.detach()
    scope: Any = SimpleNamespace(torch=torch, math=math, Tensor=torch.Tensor, **(classes or {}))
    scope.ValueError, scope.getattr = ValueError, getattr
    source = "\n".join([f"def forward({', '.join(['self', *parameters])}):", *body.lines, ""])
    try:
        module = create_script_module(root.eval(), lambda _: (), share_types=False)
        module._c._define(module._concrete_type, source, createResolutionCallbackFromEnv(scope))
    except RuntimeError as error:
        lines = str(error).strip().splitlines()
        marked = [lines[i - 1].strip() for i, line in enumerate(lines) if "<--- HERE" in line]
        raise Unscriptable(
            f"TorchScript refuses `{[*marked, ''][0]}` ({lines[0].rstrip(':')})"
        ) from None
    return module


class MemoryFile:
    """A file that takes no disk, and disappears with this object."""

    def __init__(self) -> None:
        descriptor = os.memfd_create("jitney")
        weakref.finalize(self, os.close, descriptor)
        self.path = Path(f"/proc/self/fd/{descriptor}")
