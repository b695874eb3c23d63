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
from jitney.errors import LoadError, ModelWarning
from jitney.model.backends import open_program
from jitney.model.formats.tokenizer import with_stored_tokenizer
from jitney.model.model import Model


def load(
    path: StrPath,
    device: str | torch.device = "cpu",
    op_libraries: Iterable[StrPath] = (),
    method: str | None = None,
    *,
    threads: int | None = None,
    optimize: bool = True,
    allow_native_code: bool = True,
    precision: str = "saved",
) -> Model:
    """Loads TorchScript, ONNX, a ``.pt2`` or a ``.jitney`` file, whatever its name, or a folder
    that :func:`jitney.optimize` wrote. Raises :class:`LoadError`.

    Args:
        op_libraries: Shared libraries that register the model's custom operators.
        method: The method that calling the model runs, such as ``encode`` or ``encoder.forward``.
            By default ``forward``, or the only method.
        threads: The size of ONNX Runtime's thread pool, which is fixed on loading. By default
            torch's number of threads, within the thread budget.
        optimize: Pass ``False`` to run a TorchScript graph as saved, without jitney's rewrites.
        allow_native_code: Loading a ``.pt2`` file runs code from it. Pass ``False`` to refuse such
            files, whatever their names. An optimized folder that holds one then runs its original.
        precision: ``"bfloat16"`` rounds the operands of linear layers, convolutions and attention.
            ``info.precision_error`` then has the measured error. Where that is not possible, the
            model runs as saved, with a warning.
    """
    if precision not in ("saved", "bfloat16"):
        raise LoadError(f"precision is {precision!r}; use 'saved' or 'bfloat16'")
    _locate_onnxruntime()
    load_stage = functools.partial(load, allow_native_code=allow_native_code)
    host = functools.partial(open_program, device=str(device), load_stage=load_stage)
    libraries = [op_libraries] if isinstance(op_libraries, str | os.PathLike) else [*op_libraries]

    def open_model() -> Model:
        settings = (method or "", threads or None, host, optimize, allow_native_code)
        return Model(native.Model(path, str(device), libraries, *settings, precision == "bfloat16"))

    try:
        model = open_model()
    except LoadError as error:
        _import_package_for(error)
        model = open_model()
    for warning in model.info.warnings:
        warnings.warn(f"{os.fspath(path)}: {warning}", ModelWarning, stacklevel=2)
    return with_stored_tokenizer(model, path)


def _locate_onnxruntime() -> None:
    """Tells the runtime where the onnxruntime package keeps its library, without importing it."""
    package = importlib.util.find_spec("onnxruntime")
    if package and package.origin:
        for library in Path(package.origin).parent.glob("capi/libonnxruntime.so*"):
            native.set_onnxruntime_library(library)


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
