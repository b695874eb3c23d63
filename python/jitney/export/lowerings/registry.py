"""The lowerings that jitney and its users provide, by operator."""

import inspect
import typing
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from jitney.export.graph.builder import Builder
from jitney.export.graph.value import Value
from jitney.export.signals import Unsupported

F = TypeVar("F", bound=Callable[..., Any])

#: Arguments that change no value, or whose effect shows in the result's dtype.
IGNORABLE_ARGUMENTS = {
    *("dtype", "layout", "device", "pin_memory", "memory_format", "requires_grad"),
    *("non_blocking", "implicit", "sparse_grad", "out_dtype"),
}


def _may_vary(annotation: Any) -> bool:
    if annotation in (Value, Any, inspect.Parameter.empty):
        return True
    return any(map(_may_vary, typing.get_args(annotation)))


@dataclass
class Lowering:
    """A function that takes the builder and an operator's arguments, and adds ONNX nodes. If a
    parameter's annotation does not allow a :class:`Value`, its argument is fixed at the example's
    value."""

    function: Callable[..., Any]
    route: str = "jitney"
    #: Takes the operator's arguments, and says whether the lowering may round differently.
    lossy: Callable[..., bool] | None = None

    def __call__(self, g: Builder, positional: list[Any], keywords: dict[str, Any]) -> Any:
        signature = inspect.signature(self.function, eval_str=True)
        wanted = {
            k: v
            for k, v in keywords.items()
            if k in signature.parameters or k not in IGNORABLE_ARGUMENTS
        }
        try:
            bound = signature.bind(g, *positional, **wanted)
        except TypeError as error:
            raise Unsupported(f"its lowering does not take these arguments: {error}") from None
        for name, value in list(bound.arguments.items())[1:]:
            if not _may_vary(signature.parameters[name].annotation):
                bound.arguments[name] = g.static(value)
        return self.function(*bound.args, **bound.kwargs)


@dataclass
class Decomposition:
    """A scriptable function of an operator's arguments, which is converted instead of the
    operator."""

    function: Callable[..., Any]
    route: str = "jitney"


_ENTRIES: dict[str, list[Lowering | Decomposition]] = defaultdict(list)
#: Operators whose lowerings take a dynamic list as it is: an ONNX sequence, or a vector of numbers.
TAKING_SEQUENCES: set[str] = set()


def _qualified(names: str) -> list[str]:
    return [name if "::" in name else f"aten::{name}" for name in names.split()]


def add(name: str, entry: Lowering | Decomposition) -> None:
    """Later entries are tried first."""
    _ENTRIES[name].insert(0, entry)


def find(name: str, overload: str) -> list[Lowering | Decomposition]:
    return [*_ENTRIES.get(f"{name}.{overload or 'default'}", ()), *_ENTRIES.get(name, ())]


def lowers(
    names: str, *, sequences: bool = False, lossy: Callable[..., bool] | None = None
) -> Callable[[F], F]:
    """Registers a lowering for the space-separated ``names``. A name with no overload covers all
    its overloads."""

    def register(function: F) -> F:
        for name in _qualified(names):
            add(name, Lowering(function, lossy=lossy))
            if sequences:
                TAKING_SEQUENCES.add(name.partition(".")[0])
        return function

    return register


def decomposes(names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        for name in _qualified(names):
            add(name, Decomposition(function))
        return function

    return register
