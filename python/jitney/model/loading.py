"""Opens a model file or folder."""

import functools
import importlib.util
import os
import re
import warnings
from collections.abc import Iterable
from pathlib import Path

import torch

from jitney._native import native
from jitney.common.files import StrPath
from jitney.common.folders import tuned_settings
from jitney.errors import LoadError, ModelWarning
from jitney.model.backends import open_program
from jitney.model.model import Model


def load(
    path: StrPath,
    device: str | torch.device = "cpu",
    op_libraries: Iterable[StrPath] = (),
    method: str | None = None,
    *,
    threads: int | None = None,
    optimize: bool = True,
) -> Model:
    """Loads TorchScript, ONNX or a ``.pt2`` file, whatever its name, or a folder that
    :func:`jitney.optimize` wrote. Raises :class:`LoadError`.

    Args:
        op_libraries: Shared libraries that register the model's custom operators.
        method: The method that calling the model runs, such as ``encode`` or ``encoder.forward``.
            By default ``forward``, or the only method.
        threads: The size of ONNX Runtime's thread pool, which is fixed on loading. By default
            torch's number of threads, within the thread budget.
        optimize: Pass ``False`` to run a TorchScript graph as saved, without jitney's rewrites.
    """
    threads = threads or tuned_settings(Path(path)).get("threads")
    host = functools.partial(open_program, device=str(device), threads=threads, load_stage=load)
    libraries = [op_libraries] if isinstance(op_libraries, str | os.PathLike) else op_libraries
    arguments = (path, str(device), list(libraries), method or "", host, optimize)
    try:
        model = Model(native.Model(*arguments))
    except LoadError as error:
        _import_package_for(error)
        model = Model(native.Model(*arguments))
    for warning in model.info.warnings:
        warnings.warn(f"{os.fspath(path)}: {warning}", ModelWarning, stacklevel=2)
    return model


def _import_package_for(error: LoadError) -> None:
    """Imports torchvision or torchaudio if the file failed to load for lack of their operators.
    Otherwise raises ``error``."""
    needed = re.search(r"\b(torchvision|torchaudio)(::|\.\w+\.default)", str(error))
    if needed is None or importlib.util.find_spec(needed[1]) is None:
        raise error
    try:
        importlib.import_module(needed[1])
    except Exception as cause:
        raise LoadError(f"{error}. The installed {needed[1]} fails to import: {cause}") from cause
