"""Merges the values of several paths, after a branch or around a loop.

An :class:`AbstractValue` describes a value's structure, dtypes and shapes on one path. Joining two
gives an abstract value that covers both. The parts on which they agree stay as they are. The others
become *leaves*: ONNX values that an ``If``, a ``Loop`` or the graph must output.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from jitney.export.graph import sizes
from jitney.export.graph.builder import Builder
from jitney.export.graph.dtypes import FROM_ONNX, dtype_of
from jitney.export.graph.sizes import Dim
from jitney.export.graph.value import SampleRun, Value
from jitney.export.script.heap import (
    UNSET,
    Attribute,
    Cell,
    Columns,
    Dict,
    Heap,
    List,
    Object,
    Stale,
    Tensor,
    may_alias,
    sharers,
)
from jitney.export.signals import Restart, Unmergeable

Kind = Literal[
    "fixed", "unset", "stale", "number", "tensor", "tuple", "list", "dict", "object", "dynamic list"
]
VARIES = object()


@dataclass(frozen=True, eq=False)
class AbstractValue:
    kind: Kind
    #: The value itself, if it is the same on every path.
    same: Any = VARIES
    dtype: torch.dtype = torch.bool
    shape: tuple[Dim, ...] | None = ()
    #: The members. A dynamic list has one item, which covers all its members.
    items: tuple[AbstractValue, ...] = ()
    keys: tuple[Any, ...] = ()
    #: The number, the tensor's value or the list's columns, on one path.
    held: Any = None
    sources: frozenset[Cell] = field(default_factory=frozenset)

    def outline(self) -> Any:
        """A key that is equal for abstract values that cover the same values."""
        parts = [item.outline() for item in self.items]
        return self.kind, self.same is VARIES, self.dtype, self.shape, parts

    def widened(self) -> AbstractValue:
        """Returns a copy that covers every value of the same structure, not only ``same``."""
        if self.kind in ("fixed", "unset", "stale"):
            return self
        return replace(self, same=VARIES, items=tuple(item.widened() for item in self.items))

    def forget_sizes_after(self, mark: int) -> AbstractValue:
        items = tuple(item.forget_sizes_after(mark) for item in self.items)
        shape = None if self.shape is None else sizes.forget_sizes_after(mark, self.shape)
        return replace(self, items=items, shape=shape)


def describe(heap: Heap, value: Any) -> AbstractValue:
    """Returns the abstract value of a heap value as it is now."""
    if value is UNSET:
        return AbstractValue("unset", value)
    if isinstance(value, Value | bool | int | float):
        return AbstractValue("number", value, dtype_of(value), held=value)
    if isinstance(value, tuple):
        return AbstractValue("tuple", value, items=tuple(describe(heap, item) for item in value))
    if isinstance(value, Object) and value.source is None:
        items = tuple(describe(heap, cell.content) for cell in value.attributes.values())
        return AbstractValue("object", value, items=items, keys=tuple(value.attributes))
    if not isinstance(value, Cell):
        return AbstractValue("fixed", value)
    abstract = describe_content(heap, value)
    return replace(abstract, same=value, sources=abstract.sources | sharers(value))


def describe_content(heap: Heap, cell: Cell) -> AbstractValue:
    try:
        content = heap.read(cell)
    except Restart as restart:
        return AbstractValue("stale", held=restart.node)
    if isinstance(cell, Attribute):
        return describe(heap, content)
    if isinstance(content, Value):
        if content.padding is not None or content.dtype not in FROM_ONNX.values():
            return AbstractValue("fixed", content)
        return AbstractValue("tensor", VARIES, content.dtype, content.shape, held=content)
    if isinstance(content, Columns):
        parts = tuple(
            AbstractValue("tensor", VARIES, part.dtype, part.shape) if part.sequence
            else AbstractValue("number", VARIES, part.dtype)
            for part in content.parts
        )  # fmt: skip
        member = AbstractValue("tuple", items=parts) if content.tupled else parts[0]
        return AbstractValue(
            "dynamic list", items=(member,), held=content, sources=frozenset(cell.members)
        )
    if isinstance(content, dict):
        items = tuple(describe(heap, item) for item in content.values())
        return AbstractValue("dict", items=items, keys=tuple(content))
    return AbstractValue("list", items=tuple(describe(heap, item) for item in content))


def _identical(a: Any, b: Any) -> bool:
    if isinstance(a, Value) and isinstance(b, Value):
        return a is b or (a.name == b.name != "" and a.padding is b.padding)
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_identical, a, b))
    return a is b or (type(a) is type(b) and not isinstance(a, Value) and bool(a == b))


def _with_samples_of(a: AbstractValue, b: AbstractValue) -> AbstractValue:
    """Merges the samples of one number that both paths computed, each for its own sample runs."""
    if a.same is b.same or a.kind not in ("number", "tuple"):
        return a
    if a.kind == "tuple":
        items = tuple(map(_with_samples_of, a.items, b.items))
        return replace(a, same=tuple(item.same for item in items), items=items)
    if not isinstance(a.same, Value):
        return a
    both = a.same.with_samples({**(b.same.samples or {}), **(a.same.samples or {})})
    return replace(a, same=both, held=both)


def join(
    a: AbstractValue, b: AbstractValue, *, any_rank: bool = False, keep_shapes: bool = False
) -> AbstractValue:
    """Returns an abstract value that covers ``a`` and ``b``. Raises :class:`Unmergeable`.

    Args:
        any_rank: Tensors may differ in rank.
        keep_shapes: Ignores the sizes in ``b``, which come from a single dry run.
    """
    if a.same is not VARIES and _identical(a.same, b.same):
        return _with_samples_of(a, b)
    if "stale" in (a.kind, b.kind):
        return replace(a if a.kind == "stale" else b, same=VARIES)
    if a.kind == "unset":
        return _with_any_sizes(b.widened()) if keep_shapes else b.widened()
    if b.kind == "unset":
        return a.widened()

    def inner(x: AbstractValue, y: AbstractValue) -> AbstractValue:
        return join(x, y, any_rank=any_rank, keep_shapes=keep_shapes)

    sources = a.sources | b.sources
    kinds = {a.kind, b.kind}
    if kinds <= {"list", "dynamic list"} and (
        "dynamic list" in kinds or len(a.items) != len(b.items)
    ):
        members = [*a.items, *(map(_with_any_sizes, b.items) if keep_shapes else b.items)]
        member = members[0].widened()
        for other in members[1:]:
            member = join(member, other.widened())
        return dynamic_list_of(member, sources)
    if len(kinds) > 1 or a.kind == "fixed" or a.dtype != b.dtype:
        raise Unmergeable(f"{_in_words(a)} on one path is {_in_words(b)} on another")
    if a.keys != b.keys or len(a.items) != len(b.items):
        raise Unmergeable(f"a {a.kind} has different members on different paths")
    shape = a.shape
    if shape is None or b.shape is None or len(shape) != len(b.shape):
        if not any_rank:
            raise Unmergeable("a tensor has different ranks on different paths")
        shape = None
    elif not keep_shapes:
        shape = sizes.common(shape, b.shape)
    items = tuple(map(inner, a.items, b.items))
    return AbstractValue(a.kind, VARIES, a.dtype, shape, items, a.keys, sources=sources)


def dynamic_list_of(member: AbstractValue, sources: frozenset[Cell] = frozenset()) -> AbstractValue:
    if not all(part.kind in ("tensor", "number") for part in _columns(member)):
        raise Unmergeable("a list of varying length holds something other than tensors and numbers")
    held = frozenset().union(*(part.sources for part in _columns(member)))
    return AbstractValue("dynamic list", items=(member,), sources=sources | held)


def _columns(member: AbstractValue) -> tuple[AbstractValue, ...]:
    return member.items if member.kind == "tuple" else (member,)


def _with_any_sizes(abstract: AbstractValue) -> AbstractValue:
    shape = None if abstract.shape is None else (sizes.ANY_SIZE,) * len(abstract.shape)
    return replace(
        abstract,
        shape=shape,
        items=tuple(map(_with_any_sizes, abstract.items)),
        sources=frozenset(),
    )


def _in_words(abstract: AbstractValue) -> str:
    if abstract.kind == "fixed":
        return "None" if abstract.same is None else f"a {type(abstract.same).__name__}"
    return f"a {abstract.kind}" + (
        f" of {abstract.dtype}" if abstract.kind in ("tensor", "number") else ""
    )


@dataclass(frozen=True)
class Leaf:
    """One ONNX value that a joined value needs."""

    abstract: AbstractValue  # A tensor or a number.
    listed: bool  # Whether the leaf is a dynamic list's column of such values.
    #: The content on one path: a value, a number, a list of those for a column, or None if unset.
    held: Any = None

    def variable(self, g: Builder, name: str = "") -> Value:
        if self.listed and self.abstract.kind == "number":
            return g.variable(self.abstract.dtype, (None,), name=name)
        return g.variable(self.abstract.dtype, self.abstract.shape, self.listed, name)

    def value(self, g: Builder) -> Value:
        dtype, shape = self.abstract.dtype, self.abstract.shape or ()
        if not self.listed:
            return g.cast(self._filler() if self.held is None else self.held, dtype)
        if isinstance(self.held, Value):
            return self.held
        if self.abstract.kind == "number":
            return g.vector(self.held or [], dtype)
        return g.sequence(self.held or [], dtype, shape)

    def sample(self, run_id: SampleRun) -> Any:
        def of(held: Any) -> Any:
            sample = held.sample(run_id) if isinstance(held, Value) else held
            boxed = isinstance(sample, torch.Tensor) and self.abstract.kind == "number"
            return sample.item() if boxed else sample

        if not self.listed:
            return of(self._filler() if self.held is None else self.held)
        if isinstance(self.held, Value):
            return self.held.sample(run_id)
        return list(map(of, self.held or []))

    def _filler(self) -> torch.Tensor:
        shape = [
            dim if isinstance(dim, int) and dim >= 0 else 0 for dim in self.abstract.shape or ()
        ]
        return torch.zeros(shape, dtype=self.abstract.dtype)


def leaves(abstract: AbstractValue, on_path: AbstractValue | None = None) -> Iterator[Leaf]:
    """Yields the leaves of a joined value, with their content on the path ``on_path``."""
    if on_path is not None and on_path.kind == "unset":
        on_path = None
    if abstract.same is not VARIES or abstract.kind == "stale":
        return
    if abstract.kind in ("number", "tensor"):
        yield Leaf(abstract, False, on_path and on_path.held)
    elif abstract.kind == "dynamic list":
        for index, column in enumerate(_columns(abstract.items[0])):
            if on_path is None or on_path.kind == "list":
                members = on_path.items if on_path else ()
                yield Leaf(column, True, [_columns(member)[index].held for member in members])
            else:
                yield Leaf(column, True, on_path.held.parts[index])
    else:
        for index, item in enumerate(abstract.items):
            yield from leaves(item, on_path and on_path.items[index])


def build(abstract: AbstractValue, values: Iterator[Value], node: Any) -> Any:
    """Builds the heap value for a joined value, from an ONNX value for each leaf. ``node`` is the
    branch or loop at which the paths meet."""
    if abstract.same is not VARIES:
        return abstract.same
    if abstract.kind == "number":
        return next(values)
    cell: Cell
    if abstract.kind == "stale":
        cell = Tensor(Stale(abstract.held))
    elif abstract.kind == "tensor":
        cell = Tensor(next(values))
    elif abstract.kind == "dynamic list":
        parts = tuple(next(values) for _ in _columns(abstract.items[0]))
        cell = List(Columns(parts, abstract.items[0].kind == "tuple", node))
    else:
        items = tuple(build(item, values, node) for item in abstract.items)
        if abstract.kind == "tuple":
            return items
        named = dict(zip(abstract.keys, items, strict=False))
        if abstract.kind == "object":
            return Object(None, "", {key: Attribute(item) for key, item in named.items()})
        cell = List(items) if abstract.kind == "list" else Dict(named)
    may_alias(cell, {other for source in abstract.sources for other in sharers(source)}, node)
    return cell


def assign(
    heap: Heap, cell: Cell, abstract: AbstractValue, values: Iterator[Value], node: Any
) -> None:
    """As :func:`build`, but stores the result in an existing cell."""
    built = build(abstract, values, node)
    if isinstance(cell, Attribute) or not isinstance(built, Cell):
        heap.put(cell, built)
        return
    heap.put(cell, built.content)
    may_alias(cell, built.members, node)


def leaves_of_all(
    abstracts: Sequence[AbstractValue], on_path: Sequence[AbstractValue] | None = None
) -> list[Leaf]:
    """The leaves of several joined values, in order."""
    paths: Sequence[AbstractValue | None] = on_path or [None] * len(abstracts)
    return [leaf for pair in zip(abstracts, paths, strict=True) for leaf in leaves(*pair)]
