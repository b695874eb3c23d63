"""Runs one path through a branch or a loop's body, and sets its effects aside."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jitney.export.graph.nodes import Scope
from jitney.export.graph.value import Value, World
from jitney.export.script import forms
from jitney.export.script.forms import Form
from jitney.export.script.heap import Cell, View

if TYPE_CHECKING:
    from jitney.export.script.interpreter import Interpreter


@dataclass
class Path:
    results: list[Any]
    changes: dict[Cell, Any]
    scope: Scope
    worlds: list[World]
    speculative: bool

    def changed(self, mark: int) -> list[Cell]:
        """The cells from before ``mark`` that it wrote. A view follows its parent by itself."""
        return [
            cell
            for cell, content in self.changes.items()
            if cell.serial < mark and not isinstance(content, View)
        ]


@contextmanager
def aside(vm: Interpreter, scope: Scope, worlds: list[World]) -> Iterator[int]:
    """Whatever the block does to the heap is undone. Yields the heap's mark."""
    g, mark = vm.g, vm.heap.mark()
    outer = g.worlds, g.speculative, g.rehearsal, g.loops
    g.worlds = worlds
    vm.depth += 1
    try:
        with g.within(scope):
            yield mark
    finally:
        vm.depth -= 1
        vm.heap.undo(mark)
        g.worlds, g.speculative, g.rehearsal, g.loops = outer


def explore(
    vm: Interpreter, scope: Scope, worlds: list[World], run: Callable[[], list[Any]]
) -> Path:
    with aside(vm, scope, worlds) as mark:
        return Path(run(), vm.heap.changes(mark), scope, vm.g.worlds, vm.g.speculative)


def snapshot(vm: Interpreter, path: Path, cells: Iterable[Cell]) -> list[Form]:
    """The forms of a path's results, and then of the contents that it leaves in ``cells``."""
    with aside(vm, path.scope, path.worlds):
        vm.heap.apply(path.changes)
        return [forms.describe(vm.heap, result) for result in path.results] + [
            forms.describe_content(vm.heap, cell) for cell in cells
        ]


def install(
    vm: Interpreter, joined: Sequence[Form], cells: Sequence[Cell], values: list[Value], node: Any
) -> list[Any]:
    """The inverse of :func:`snapshot`, from a value for each leaf."""
    supply, count = iter(values), len(joined) - len(cells)
    results = [forms.build(form, supply, node) for form in joined[:count]]
    for cell, form in zip(cells, joined[count:], strict=True):
        forms.assign(vm.heap, cell, form, supply, node)
    return results
