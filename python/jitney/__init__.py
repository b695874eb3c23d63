"""Run, export and serve TorchScript models. Importing this registers ``torch.ops.jitney``."""

from importlib import import_module as _import_module
from importlib.metadata import version as _version
from typing import TYPE_CHECKING, Any

from jitney import nn, quantization
from jitney._native import (
    cmake_prefix_path,
    cpu_capability,
    has_cuda_kernels,
    include_path,
    link_flags,
    set_thread_budget,
    thread_budget,
)
from jitney.errors import (
    Error,
    ExportError,
    InputError,
    LoadError,
    ModelWarning,
    OutOfMemory,
    Overloaded,
    TimedOut,
)
from jitney.model import Model, load
from jitney.model.preparing import prepare
from jitney.model.saving import save
from jitney.model.signature import Signature, ValueSpec
from jitney.nn.geometry import perspective_matrix
from jitney.quantization import quantize
from jitney.serving import Batcher, Server, Service

if TYPE_CHECKING:
    from jitney import bench, export
    from jitney import ray as ray
    from jitney.compiling import compile as compile
    from jitney.export import export_onnx
    from jitney.splitting import split
    from jitney.tuning import optimize

__version__ = _version("jitney")

__all__ = [
    "Batcher",
    "Error",
    "ExportError",
    "InputError",
    "LoadError",
    "Model",
    "ModelWarning",
    "OutOfMemory",
    "Overloaded",
    "Server",
    "Service",
    "Signature",
    "TimedOut",
    "ValueSpec",
    "bench",
    "cmake_prefix_path",
    "cpu_capability",
    "export",
    "export_onnx",
    "has_cuda_kernels",
    "include_path",
    "link_flags",
    "load",
    "nn",
    "optimize",
    "perspective_matrix",
    "prepare",
    "quantization",
    "quantize",
    "save",
    "set_thread_budget",
    "split",
    "thread_budget",
]

# These take a second to import, so they are imported on first use.
_LAZY_MODULES = ("bench", "export", "ray")
_LAZY_FUNCTIONS = {
    "compile": "compiling",
    "export_onnx": "export",
    "optimize": "tuning",
    "split": "splitting",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return _import_module(f"jitney.{name}")
    if name in _LAZY_FUNCTIONS:
        return getattr(_import_module(f"jitney.{_LAZY_FUNCTIONS[name]}"), name)
    raise AttributeError(f"module 'jitney' has no attribute '{name}'")
