"""Exports TorchScript to ONNX, checked against the original. docs/export.md is the guide."""

from collections.abc import Callable
from typing import Any, TypeVar

from jitney.errors import Error
from jitney.export.exporter import export_onnx
from jitney.export.graph.builder import Builder
from jitney.export.graph.value import Value
from jitney.export.lowerings import registry
from jitney.export.torch_onnx import register_symbolics, translation_table

__all__ = [
    "Builder",
    "Value",
    "export_onnx",
    "register_decomposition",
    "register_lowering",
    "register_symbolics",
    "translation_table",
]

F = TypeVar("F", bound=Callable[..., Any])


def register_lowering(operator: str) -> Callable[[F], F]:
    """A decorator for a function that adds an operator's ONNX nodes.

    It takes a :class:`Builder` and then the operator's arguments, with a :class:`Value` for each
    tensor, and returns a value for each result. ``operator`` is ``namespace::name``, perhaps with
    ``.overload``.
    """
    return _registrar(operator, lambda function: registry.Lowering(function, "user"))


def register_decomposition(operator: str) -> Callable[[F], F]:
    """A decorator for a scriptable function that computes an operator in terms of other
    operators."""
    return _registrar(operator, lambda function: registry.Decomposition(function, "user"))


def _registrar(operator: str, wrap: Callable[[F], Any]) -> Callable[[F], F]:
    if not isinstance(operator, str) or "::" not in operator:
        raise Error(f"the operator is {operator!r}; give its name as 'namespace::name'")

    def register(function: F) -> F:
        registry.add(operator, wrap(function))
        return function

    return register
