"""TorchScript's mutable values. ONNX has none, so each becomes a cell that holds its latest
content.

Immutable values need no cell: constants, tuples, and a :class:`Value` for a number that is known
only at run time.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from jitney.export.graph import sizes
from jitney.export.graph.builder import Builder
from jitney.export.graph.value import Value
from jitney.export.signals import Restart

#: The value of a variable that TorchScript has proven to be unused, as after an early return.
UNSET = type("Unset", (), {})()


class Cell:
    def __init__(self, content: Any, saved: bool = False) -> None:
        self.content = content
        #: The order of creation. Cells from the model's file count as older than every branch, even
        #: if they are first read inside one.
        self.serial = -1 if saved else sizes.serial()
        #: The cells that may share this cell's memory on some path, each with the branch or loop
        #: that made it uncertain.
        self.aliases: dict[Cell, Any] = {}
        #: For a dynamic list, the tensors that may be in it.
        self.members: set[Cell] = set()


class Tensor(Cell):
    """Holds a :class:`Value` or a :class:`View`."""

    viewed = False

    @property
    def root(self) -> Tensor:
        return self.content.parent.root if isinstance(self.content, View) else self


class List(Cell):
    """Holds a tuple of members, or :class:`Columns`."""


class Dict(Cell):
    """Holds a dict, which is never changed, only replaced."""


class Attribute(Cell):
    """Holds any value."""


@dataclass(eq=False)
class Object:
    """A module, or an instance of a scripted class."""

    source: Any  # torch's module, whose attributes are loaded on first use. None for other objects.
    path: str
    attributes: dict[str, Attribute]


@dataclass(frozen=True)
class Columns:
    """A dynamic list: an ONNX sequence if it holds tensors, or a vector if it holds numbers. A list
    of tuples has one such column for each position in the tuple."""

    parts: tuple[Value, ...]
    tupled: bool
    origin: Any = None  # The loop or branch that made it.


@dataclass(frozen=True)
class Stale:
    """The content of a cell after a write to another cell that may share its memory."""

    node: Any


class ViewMapping(Protocol):
    """Reads a view out of its parent, and writes it back."""

    def extract(self, parent: Value) -> Value: ...
    def insert(self, parent: Value, part: Value) -> Value: ...


@dataclass(frozen=True)
class View:
    parent: Tensor
    mapping: ViewMapping
    seen: Value  # The parent's value when `value` was computed.
    value: Value


class Heap:
    """Reads and writes cells, and can undo the writes."""

    def __init__(self, g: Builder) -> None:
        self._g = g
        self._log: list[tuple[Cell, Any]] = []
        #: The cells that the model has written to, on any path.
        self.written: weakref.WeakSet[Cell] = weakref.WeakSet()
        #: Converts a sample to a heap value.
        self.to_heap: Callable[[Any], Any] = lambda sample: sample

    def mark(self) -> int:
        return len(self._log)

    def forget(self) -> None:
        """Drops the undo log, once no write so far can be undone."""
        self._log.clear()

    def changes(self, mark: int) -> dict[Cell, Any]:
        return {cell: cell.content for cell, _ in self._log[mark:]}

    def undo(self, mark: int) -> None:
        while len(self._log) > mark:
            cell, content = self._log.pop()
            cell.content = content

    def put(self, cell: Cell, content: Any) -> None:
        """Sets a cell's content, without updating its parent or its aliases."""
        self._log.append((cell, cell.content))
        cell.content = content

    def apply(self, changes: dict[Cell, Any]) -> None:
        for cell, content in changes.items():
            self.put(cell, content)

    def read(self, cell: Cell) -> Any:
        content = cell.content
        if isinstance(content, Stale):
            raise Restart(content.node)
        if isinstance(content, View):
            parent = self.read(content.parent)
            if parent is not content.seen:
                content = replace(content, seen=parent, value=content.mapping.extract(parent))
                self.put(cell, content)
            return content.value
        run_id = self._g.dry_run
        if run_id is None or isinstance(cell, Attribute):
            return content
        if isinstance(content, Value) and content.constant is None:
            self.put(
                cell, replace(self._g.constant(content.sample(run_id)), padding=content.padding)
            )
        elif isinstance(content, Columns):
            columns = [map(self.to_heap, part.sample(run_id)) for part in content.parts]
            self.put(cell, tuple(zip(*columns, strict=True) if content.tupled else columns[0]))
        return cell.content

    def write(self, cell: Cell, content: Any) -> None:
        if isinstance(view := cell.content, View):
            self.write(view.parent, view.mapping.insert(self.read(view.parent), content))
            self.put(cell, replace(view, seen=self.read(view.parent), value=content))
            return
        self.put(cell, content)
        self.written.add(cell)
        if self._g.dry_run is None:
            for other, node in cell.aliases.items():
                if not isinstance(other.content, View):
                    self.put(other, Stale(node))


def sharers(cell: Cell) -> set[Cell]:
    """The cells that may share this cell's memory, including the cell itself."""
    root = cell.root if isinstance(cell, Tensor) else cell
    return {root, *root.aliases}


def may_alias(cell: Cell, others: Iterable[Cell], node: Any) -> None:
    """Records that ``cell`` may alias ``others``, so that a write to either makes the other stale.
    A write to a list does not affect the tensors in it."""
    for other in others:
        if other is cell:
            continue
        if isinstance(cell, Tensor) or not isinstance(other, Tensor):
            cell.aliases.setdefault(other, node)
        else:
            cell.members.add(other)
        if isinstance(other, Tensor) or not isinstance(cell, Tensor):
            other.aliases.setdefault(cell, node)
        else:
            other.members.add(cell)
