"""A value in the graph that is being built."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from jitney.export.graph.sizes import Dim
from jitney.export.signals import Unsupported

#: Identifies a sample run: one run of the model on concrete inputs, alongside the conversion. The
#: tuple holds the run's index, then an iteration number for each enclosing loop.
SampleRun = tuple[int, ...]


class Owner(ABC):
    """What a value needs from the builder that made it. The builder documents these methods."""

    @abstractmethod
    def op(self, op: str, *inputs: Any, **attributes: Any) -> Value: ...
    @abstractmethod
    def constant(self, data: Any, dtype: torch.dtype | None = None) -> Value: ...
    @abstractmethod
    def binary(self, op: str, a: Any, b: Any) -> Value: ...
    @abstractmethod
    def floor_divide(self, a: Any, b: Any) -> Value: ...
    @abstractmethod
    def remainder(self, a: Any, b: Any) -> Value: ...
    @abstractmethod
    def negate(self, condition: Any) -> Value: ...
    @abstractmethod
    def decide(self, condition: Any) -> bool: ...


@dataclass(eq=False, repr=False)
class Value:
    """A tensor, a number as a tensor of rank 0, or a sequence of tensors.

    Arithmetic and comparisons add nodes, with Python's meaning of ``//`` and ``%``. Both sides
    must have one dtype, or one must be a Python number.
    """

    g: Owner
    name: str  # Empty for a constant.
    dtype: torch.dtype
    #: The sizes that hold for all inputs; for a sequence, of each member. None if the rank is
    #: unknown.
    shape: tuple[Dim, ...] | None
    sequence: bool = False
    constant: torch.Tensor | None = None
    #: What is proven of the elements, for an integer scalar or a short vector of integers.
    entries: tuple[Dim, ...] | None = None
    #: This value in each sample run. Samples give dtypes and ranks. A sample becomes a constant in
    #: the graph only together with a check that refuses other values.
    samples: Mapping[SampleRun, Any] | None = None
    #: For a nested tensor, which the export holds padded: the mask of the padding.
    padding: Any = None
    #: For a complex tensor: its imaginary part. ``name`` then refers to the real part.
    imaginary: Any = None

    @property
    def dims(self) -> tuple[Dim, ...]:
        if self.shape is None:
            raise Unsupported("the rank of an intermediate result is not known")
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.dims)

    def sample(self, run_id: SampleRun) -> Any:
        if self.constant is not None:
            return self.constant
        for length in range(len(run_id), 0, -1):
            if self.samples is not None and run_id[:length] in self.samples:
                return self.samples[run_id[:length]]
        raise Unsupported("it needs a value that is known only when the graph runs")

    def with_samples(self, samples: Mapping[SampleRun, Any]) -> Value:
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


#: An integer argument, which may be known only at run time.
Int = int | Value
Number = bool | int | float | Value


def values_in(arguments: Any) -> list[Value]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Value)]


def sample_of(arguments: Any, run_id: SampleRun) -> Any:
    return tree_map(lambda x: x.sample(run_id) if isinstance(x, Value) else x, arguments)
