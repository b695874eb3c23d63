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
INERT = {
    *("dtype", "layout", "device", "pin_memory", "memory_format", "requires_grad"),
    *("non_blocking", "implicit", "sparse_grad", "out_dtype"),
}


def _may_vary(annotation: Any) -> bool:
    if annotation in (Value, Any, inspect.Parameter.empty):
        return True
    return any(map(_may_vary, typing.get_args(annotation)))


@dataclass
class Lowering:
    """A function of the builder and the operator's arguments. A parameter whose annotation has no
    room for a :class:`Value` is fixed at the example's value."""

    function: Callable[..., Any]
    route: str = "jitney"
    #: Whether, for these arguments, it may round otherwise than the operator does.
    lossy: Callable[..., bool] | None = None

    def __call__(self, g: Builder, positional: list[Any], keywords: dict[str, Any]) -> Any:
        signature = inspect.signature(self.function, eval_str=True)
        wanted = {k: v for k, v in keywords.items() if k in signature.parameters or k not in INERT}
        try:
            bound = signature.bind(g, *positional, **wanted)
        except TypeError as error:
            raise Unsupported(f"its lowering does not take these arguments: {error}") from None
        for name, value in list(bound.arguments.items())[1:]:
            if not _may_vary(signature.parameters[name].annotation):
                bound.arguments[name] = g.static(value)
        return self.function(*bound.args, **bound.kwargs)


@dataclass
class Recipe:
    """A scriptable function of the operator's arguments, which is converted in its place."""

    function: Callable[..., Any]
    route: str = "jitney"


_ENTRIES: dict[str, list[Lowering | Recipe]] = defaultdict(list)
#: Their lowerings take a list of open length as a sequence, or as one dimension of numbers.
TAKING_SEQUENCES: set[str] = set()


def _qualified(names: str) -> list[str]:
    return [name if "::" in name else f"aten::{name}" for name in names.split()]


def add(name: str, entry: Lowering | Recipe) -> None:
    """Later entries are tried first."""
    _ENTRIES[name].insert(0, entry)


def find(name: str, overload: str) -> list[Lowering | Recipe]:
    return [*_ENTRIES.get(f"{name}.{overload or 'default'}", ()), *_ENTRIES.get(name, ())]


def lowers(
    names: str, *, sequences: bool = False, lossy: Callable[..., bool] | None = None
) -> Callable[[F], F]:
    """``names`` are separated by spaces. One without an overload covers them all."""

    def register(function: F) -> F:
        for name in _qualified(names):
            add(name, Lowering(function, lossy=lossy))
            if sequences:
                TAKING_SEQUENCES.add(name.partition(".")[0])
        return function

    return register


def recipe(names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        for name in _qualified(names):
            add(name, Recipe(function))
        return function

    return register
