"""Run TorchScript models. Importing this registers the operators in ``torch.ops.jitney``."""

from importlib.metadata import version as _version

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
from jitney.quantization import quantize
from jitney.saving import save
from jitney.serving import Server
from jitney.signature import Signature, ValueSpec

__version__ = _version("jitney")

__all__ = [
    "Error",
    "ExportError",
    "InputError",
    "LoadError",
    "Model",
    "ModelWarning",
    "Overloaded",
    "Server",
    "Signature",
    "ValueSpec",
    "cmake_prefix_path",
    "cpu_capability",
    "include_path",
    "link_flags",
    "load",
    "nn",
    "perspective_matrix",
    "quantization",
    "quantize",
    "save",
    "set_thread_budget",
    "thread_budget",
]
