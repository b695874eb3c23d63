"""A value in the graph that is being built."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from jitney.export.graph.sizes import Dim
from jitney.export.signals import Unsupported

if TYPE_CHECKING:
    from jitney.export.graph.builder import Builder

#: One run of the model beside the conversion: its index, then an iteration for each loop.
World = tuple[int, ...]


@dataclass(eq=False, repr=False)
class Value:
    """A tensor, a number as a tensor of rank 0, or a sequence of tensors.

    Arithmetic and comparisons add nodes, with Python's meaning of ``//`` and ``%``. Both sides
    must have one dtype, or one must be a Python number.
    """

    g: Builder
    name: str  # Empty for a constant.
    dtype: torch.dtype
    #: What is proven, whatever the inputs. For a sequence, of each member. None: any rank.
    shape: tuple[Dim, ...] | None
    sequence: bool = False
    constant: torch.Tensor | None = None
    #: What is proven of the elements of a short list of integers, or of a single one.
    entries: tuple[Dim, ...] | None = None
    #: What the original computed here. They give dtypes and ranks, and are never baked in
    #: without a check in the graph.
    samples: Mapping[World, Any] | None = None
    #: For a nested tensor, which is held padded: where the padding is.
    padding: Any = None
    #: For a complex tensor, whose name is that of its real part: the other part.
    imaginary: Any = None

    @property
    def dims(self) -> tuple[Dim, ...]:
        if self.shape is None:
            raise Unsupported("the rank of an intermediate result is not known")
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.dims)

    def sample(self, world: World) -> Any:
        if self.constant is not None:
            return self.constant
        for length in range(len(world), 0, -1):
            if self.samples is not None and world[:length] in self.samples:
                return self.samples[world[:length]]
        raise Unsupported("it needs a value that is known only when the graph runs")

    def with_samples(self, samples: Mapping[World, Any]) -> Value:
        return replace(self, samples=samples)

    def __repr__(self) -> str:
        return f"<Value {self.name or 'constant'} {self.dtype} {self.shape}>"

    def __bool__(self) -> bool:
        raise Unsupported("it branches on a value that is known only when the graph runs")

    def __add__(self, other: Any) -> Value:
        return self.g.binary("Add", self, other)

    def __radd__(self, other: Any) -> Value:
        return self.g.binary("Add", other, self)

    def __sub__(self, other: Any) -> Value:
        return self.g.binary("Sub", self, other)

    def __rsub__(self, other: Any) -> Value:
        return self.g.binary("Sub", other, self)

    def __mul__(self, other: Any) -> Value:
        return self.g.binary("Mul", self, other)

    def __rmul__(self, other: Any) -> Value:
        return self.g.binary("Mul", other, self)

    def __truediv__(self, other: Any) -> Value:
        return self.g.binary("Div", self, other)

    def __rtruediv__(self, other: Any) -> Value:
        return self.g.binary("Div", other, self)

    def __floordiv__(self, other: Any) -> Value:
        return self.g.floor_divide(self, other)

    def __rfloordiv__(self, other: Any) -> Value:
        return self.g.floor_divide(other, self)

    def __mod__(self, other: Any) -> Value:
        return self.g.remainder(self, other)

    def __rmod__(self, other: Any) -> Value:
        return self.g.remainder(other, self)

    def __lt__(self, other: Any) -> Value:
        return self.g.binary("Less", self, other)

    def __le__(self, other: Any) -> Value:
        return self.g.binary("LessOrEqual", self, other)

    def __gt__(self, other: Any) -> Value:
        return self.g.binary("Less", other, self)

    def __ge__(self, other: Any) -> Value:
        return self.g.binary("LessOrEqual", other, self)

    def __and__(self, other: Any) -> Value:
        return self.g.binary("And", self, other)

    __rand__ = __and__

    def __or__(self, other: Any) -> Value:
        return self.g.binary("Or", self, other)

    __ror__ = __or__

    def __invert__(self) -> Value:
        return self.g.negate(self)

    def __neg__(self) -> Value:
        return self.g.op("Neg", self)

    def __matmul__(self, other: Value) -> Value:
        return self.g.op("MatMul", self, other)


#: An argument that may be known only when the graph runs.
Int = int | Value
Number = bool | int | float | Value


def values_in(arguments: Any) -> list[Value]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Value)]


def sample_of(arguments: Any, world: World) -> Any:
    return tree_map(lambda x: x.sample(world) if isinstance(x, Value) else x, arguments)
