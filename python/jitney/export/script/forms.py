"""Where paths meet, one ONNX value must stand for what each of them gives.

A :class:`Form` describes a value on one path. Joining two gives the form that covers both: what
they agree on stays, and the rest becomes *leaves* that a branch, a loop or the graph passes on.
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
from jitney.export.graph.value import Value, World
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
    "fixed", "unset", "stale", "number", "tensor", "tuple", "list", "dict", "object", "open"
]
VARIES = object()


@dataclass(frozen=True, eq=False)
class Form:
    kind: Kind
    #: The value itself, while it is the same on every path.
    same: Any = VARIES
    dtype: torch.dtype = torch.bool
    shape: tuple[Dim, ...] | None = ()
    #: An open list has the form of its members here.
    items: tuple[Form, ...] = ()
    keys: tuple[Any, ...] = ()
    #: The number or the tensor's value, or the columns, on one path.
    held: Any = None
    sources: frozenset[Cell] = field(default_factory=frozenset)

    def outline(self) -> Any:
        """Equal for forms that cover the same values."""
        parts = [item.outline() for item in self.items]
        return self.kind, self.same is VARIES, self.dtype, self.shape, parts

    def loosened(self) -> Form:
        """The same, for any value of its kind."""
        if self.kind in ("fixed", "unset", "stale"):
            return self
        return replace(self, same=VARIES, items=tuple(item.loosened() for item in self.items))

    def older_than(self, mark: int) -> Form:
        items = tuple(item.older_than(mark) for item in self.items)
        shape = None if self.shape is None else sizes.older_than(mark, self.shape)
        return replace(self, items=items, shape=shape)


def describe(heap: Heap, value: Any) -> Form:
    """The form of a value as it is now."""
    if value is UNSET:
        return Form("unset", value)
    if isinstance(value, Value | bool | int | float):
        return Form("number", value, dtype_of(value), held=value)
    if isinstance(value, tuple):
        return Form("tuple", value, items=tuple(describe(heap, item) for item in value))
    if isinstance(value, Object) and value.source is None:
        items = tuple(describe(heap, cell.content) for cell in value.attributes.values())
        return Form("object", value, items=items, keys=tuple(value.attributes))
    if not isinstance(value, Cell):
        return Form("fixed", value)
    form = describe_content(heap, value)
    return replace(form, same=value, sources=form.sources | sharers(value))


def describe_content(heap: Heap, cell: Cell) -> Form:
    try:
        content = heap.read(cell)
    except Restart as restart:
        return Form("stale", held=restart.node)
    if isinstance(cell, Attribute):
        return describe(heap, content)
    if isinstance(content, Value):
        if content.padding is not None or content.dtype not in FROM_ONNX.values():
            return Form("fixed", content)
        return Form("tensor", VARIES, content.dtype, content.shape, held=content)
    if isinstance(content, Columns):
        parts = tuple(
            Form("tensor", VARIES, part.dtype, part.shape) if part.sequence
            else Form("number", VARIES, part.dtype)
            for part in content.parts
        )  # fmt: skip
        member = Form("tuple", items=parts) if content.tupled else parts[0]
        return Form("open", items=(member,), held=content, sources=frozenset(cell.members))
    if isinstance(content, dict):
        items = tuple(describe(heap, item) for item in content.values())
        return Form("dict", items=items, keys=tuple(content))
    return Form("list", items=tuple(describe(heap, item) for item in content))


def _identical(a: Any, b: Any) -> bool:
    if isinstance(a, Value) and isinstance(b, Value):
        return a is b or (a.name == b.name != "" and a.padding is b.padding)
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_identical, a, b))
    return a is b or (type(a) is type(b) and not isinstance(a, Value) and bool(a == b))


def _with_samples_of(a: Form, b: Form) -> Form:
    """Each path may have measured the same size, but has samples for its own worlds alone."""
    if a.same is b.same or a.kind not in ("number", "tuple"):
        return a
    if a.kind == "tuple":
        items = tuple(map(_with_samples_of, a.items, b.items))
        return replace(a, same=tuple(item.same for item in items), items=items)
    if not isinstance(a.same, Value):
        return a
    both = a.same.with_samples({**(b.same.samples or {}), **(a.same.samples or {})})
    return replace(a, same=both, held=both)


def join(a: Form, b: Form, *, any_rank: bool = False, keep_shapes: bool = False) -> Form:
    """Raises :class:`Unmergeable`.

    Args:
        any_rank: Tensors may differ in rank.
        keep_shapes: Takes only structure from ``b``, whose sizes are those of one run.
    """
    if a.same is not VARIES and _identical(a.same, b.same):
        return _with_samples_of(a, b)
    if "stale" in (a.kind, b.kind):
        return replace(a if a.kind == "stale" else b, same=VARIES)
    if a.kind == "unset":
        return _vacant(b.loosened()) if keep_shapes else b.loosened()
    if b.kind == "unset":
        return a.loosened()

    def inner(x: Form, y: Form) -> Form:
        return join(x, y, any_rank=any_rank, keep_shapes=keep_shapes)

    sources = a.sources | b.sources
    kinds = {a.kind, b.kind}
    if kinds <= {"list", "open"} and ("open" in kinds or len(a.items) != len(b.items)):
        members = [*a.items, *(map(_vacant, b.items) if keep_shapes else b.items)]
        member = members[0].loosened()
        for other in members[1:]:
            member = join(member, other.loosened())
        return as_open(member, sources)
    if len(kinds) > 1 or a.kind == "fixed" or a.dtype != b.dtype:
        raise Unmergeable(f"{_words(a)} on one path is {_words(b)} on another")
    if a.keys != b.keys or len(a.items) != len(b.items):
        raise Unmergeable(f"a {a.kind} has other members on another path")
    shape = a.shape
    if shape is None or b.shape is None or len(shape) != len(b.shape):
        if not any_rank:
            raise Unmergeable("a tensor has another number of dimensions on another path")
        shape = None
    elif not keep_shapes:
        shape = sizes.common(shape, b.shape)
    items = tuple(map(inner, a.items, b.items))
    return Form(a.kind, VARIES, a.dtype, shape, items, a.keys, sources=sources)


def as_open(member: Form, sources: frozenset[Cell] = frozenset()) -> Form:
    if not all(part.kind in ("tensor", "number") for part in _columns(member)):
        raise Unmergeable("a list of open length holds more than tensors and numbers")
    held = frozenset().union(*(part.sources for part in _columns(member)))
    return Form("open", items=(member,), sources=sources | held)


def _columns(member: Form) -> tuple[Form, ...]:
    return member.items if member.kind == "tuple" else (member,)


def _vacant(form: Form) -> Form:
    shape = None if form.shape is None else (sizes.VACANT,) * len(form.shape)
    return replace(form, shape=shape, items=tuple(map(_vacant, form.items)), sources=frozenset())


def _words(form: Form) -> str:
    if form.kind == "fixed":
        return "None" if form.same is None else f"a {type(form.same).__name__}"
    return f"a {form.kind}" + (f" of {form.dtype}" if form.kind in ("tensor", "number") else "")


@dataclass(frozen=True)
class Leaf:
    """One ONNX value that a joined form needs."""

    form: Form  # Of a tensor or a number.
    listed: bool  # It is a column of these.
    #: On one path: a value or a number, for a column perhaps a list of them, or None if unset.
    held: Any = None

    def variable(self, g: Builder, name: str = "") -> Value:
        if self.listed and self.form.kind == "number":
            return g.variable(self.form.dtype, (None,), name=name)
        return g.variable(self.form.dtype, self.form.shape, self.listed, name)

    def value(self, g: Builder) -> Value:
        dtype, shape = self.form.dtype, self.form.shape or ()
        if not self.listed:
            return g.cast(self._filler() if self.held is None else self.held, dtype)
        if isinstance(self.held, Value):
            return self.held
        if self.form.kind == "number":
            return g.vector(self.held or [], dtype)
        return g.sequence(self.held or [], dtype, shape)

    def sample(self, world: World) -> Any:
        def of(held: Any) -> Any:
            sample = held.sample(world) if isinstance(held, Value) else held
            boxed = isinstance(sample, torch.Tensor) and self.form.kind == "number"
            return sample.item() if boxed else sample

        if not self.listed:
            return of(self._filler() if self.held is None else self.held)
        if isinstance(self.held, Value):
            return self.held.sample(world)
        return list(map(of, self.held or []))

    def _filler(self) -> torch.Tensor:
        shape = [dim if isinstance(dim, int) and dim >= 0 else 0 for dim in self.form.shape or ()]
        return torch.zeros(shape, dtype=self.form.dtype)


def leaves(form: Form, on_path: Form | None = None) -> Iterator[Leaf]:
    """Those of a joined form, with what one of the paths has for them."""
    if on_path is not None and on_path.kind == "unset":
        on_path = None
    if form.same is not VARIES or form.kind == "stale":
        return
    if form.kind in ("number", "tensor"):
        yield Leaf(form, False, on_path and on_path.held)
    elif form.kind == "open":
        for index, column in enumerate(_columns(form.items[0])):
            if on_path is None or on_path.kind == "list":
                members = on_path.items if on_path else ()
                yield Leaf(column, True, [_columns(member)[index].held for member in members])
            else:
                yield Leaf(column, True, on_path.held.parts[index])
    else:
        for index, item in enumerate(form.items):
            yield from leaves(item, on_path and on_path.items[index])


def build(form: Form, values: Iterator[Value], node: Any) -> Any:
    """The value of a joined form, from a value for each leaf. ``node`` made the paths meet."""
    if form.same is not VARIES:
        return form.same
    if form.kind == "number":
        return next(values)
    cell: Cell
    if form.kind == "stale":
        cell = Tensor(Stale(form.held))
    elif form.kind == "tensor":
        cell = Tensor(next(values))
    elif form.kind == "open":
        parts = tuple(next(values) for _ in _columns(form.items[0]))
        cell = List(Columns(parts, form.items[0].kind == "tuple", node))
    else:
        items = tuple(build(item, values, node) for item in form.items)
        if form.kind == "tuple":
            return items
        named = dict(zip(form.keys, items, strict=False))
        if form.kind == "object":
            return Object(None, "", {key: Attribute(item) for key, item in named.items()})
        cell = List(items) if form.kind == "list" else Dict(named)
    may_alias(cell, {other for source in form.sources for other in sharers(source)}, node)
    return cell


def assign(heap: Heap, cell: Cell, form: Form, values: Iterator[Value], node: Any) -> None:
    """Gives a cell the content that a joined form of its contents stands for."""
    built = build(form, values, node)
    if isinstance(cell, Attribute) or not isinstance(built, Cell):
        heap.put(cell, built)
        return
    heap.put(cell, built.content)
    may_alias(cell, built.members, node)


def unbundle(forms: Sequence[Form], on_path: Sequence[Form] | None = None) -> list[Leaf]:
    """The leaves of several forms."""
    paths: Sequence[Form | None] = on_path or [None] * len(forms)
    return [leaf for pair in zip(forms, paths, strict=True) for leaf in leaves(*pair)]
