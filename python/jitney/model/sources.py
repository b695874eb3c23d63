"""Gives the tools that rewrite a model its TorchScript, whichever form the user has it in."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from jitney.common.files import StrPath
from jitney.common.scratch import scratch_folder
from jitney.errors import Error
from jitney.model.formats.archives import save_module
from jitney.model.loading import load
from jitney.model.model import Model, require_torchscript
from jitney.model.saving import save

ModelSource = torch.nn.Module | torch.export.ExportedProgram | StrPath


def files_of(source: ModelSource) -> list[Path]:
    """The source's file, if it is one."""
    return [Path(source)] if isinstance(source, str | os.PathLike) else []


def load_as_torchscript(
    stack: ExitStack,
    source: ModelSource,
    action: str,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    op_libraries: Iterable[StrPath] = (),
    method: str | None = None,
    device: str = "cpu",
) -> tuple[Path, Model]:
    """Returns a TorchScript file, which lasts as long as ``stack``, and its model as saved.

    Args:
        action: The verb for an error message.
        example_inputs: Needed for a module that must be traced.
    """
    for path in files_of(source):
        model = load(path, device, op_libraries, method, optimize=False)
        if model.info.format != "torch.export" or path.is_dir():
            require_torchscript(model, path, action, keeps_tokenizer=action == "quantize")
            return path, model
        del model
    path = stack.enter_context(scratch_folder()) / "model.pt"
    if isinstance(source, torch.jit.ScriptModule):
        save_module(source, path)
    elif isinstance(source, torch.nn.Module):
        save(source, path, example_inputs, example_kwargs=example_kwargs, store_example=False)
    elif isinstance(source, torch.export.ExportedProgram | str | os.PathLike):
        _convert(source, path, action)
    else:
        raise Error(
            f"cannot {action} a {type(source).__name__}; pass a module, a torch.export program, "
            "or the path of a file"
        )
    return path, load(path, device, op_libraries, method, optimize=False)


def _convert(source: torch.export.ExportedProgram | StrPath, path: Path, action: str) -> None:
    from jitney.model.backends.exported import ExportedProgram
    from jitney.model.fx.statements import Unscriptable

    try:
        ExportedProgram(source, "cpu").write_torchscript(path)
    except Unscriptable as error:
        raise Error(
            f"cannot {action} this torch.export program, since {error}; pass the module that it "
            "was made from"
        ) from None
