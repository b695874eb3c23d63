"""Run, export and serve TorchScript models. Importing this registers ``torch.ops.jitney``."""

from importlib import import_module as _import_module
from importlib.metadata import version as _version
from typing import TYPE_CHECKING, Any

from jitney import nn, quantization
from jitney._native import (
    cmake_prefix_path,
    cpu_capability,
    include_path,
    link_flags,
    set_thread_budget,
    thread_budget,
)
from jitney.errors import Error, ExportError, InputError, LoadError, ModelWarning, Overloaded
from jitney.geometry import perspective_matrix
from jitney.model import Model, load
from jitney.preparing import prepare
from jitney.quantization import quantize
from jitney.saving import save
from jitney.serving import Batcher, Server, Service
from jitney.signature import Signature, ValueSpec

if TYPE_CHECKING:
    from jitney import export
    from jitney.export import export_onnx

__version__ = _version("jitney")

__all__ = [
    "Batcher",
    "Error",
    "ExportError",
    "InputError",
    "LoadError",
    "Model",
    "ModelWarning",
    "Overloaded",
    "Server",
    "Service",
    "Signature",
    "ValueSpec",
    "cmake_prefix_path",
    "cpu_capability",
    "export",
    "export_onnx",
    "include_path",
    "link_flags",
    "load",
    "nn",
    "perspective_matrix",
    "prepare",
    "quantization",
    "quantize",
    "save",
    "set_thread_budget",
    "thread_budget",
]


def __getattr__(name: str) -> Any:
    """The exporter takes a second to import, which a program that only runs models is spared."""
    if name not in ("export", "export_onnx"):
        raise AttributeError(f"module 'jitney' has no attribute '{name}'")
    module = _import_module("jitney.export")
    return module if name == "export" else module.export_onnx
