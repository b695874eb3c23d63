"""Runs one path through a branch or a loop's body, and records its effects without keeping them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from jitney.export.graph.nodes import Scope
from jitney.export.graph.value import SampleRun, Value
from jitney.export.script import joining
from jitney.export.script.context import Context
from jitney.export.script.heap import Cell, View
from jitney.export.script.joining import AbstractValue


@dataclass
class Path:
    results: list[Any]
    changes: dict[Cell, Any]
    scope: Scope
    sample_runs: list[SampleRun]
    speculative: bool

    def changed(self, mark: int) -> list[Cell]:
        """The cells, created before ``mark``, that the path wrote to. Views are left out, since
        they are recomputed from their parents."""
        return [
            cell
            for cell, content in self.changes.items()
            if cell.serial < mark and not isinstance(content, View)
        ]


@contextmanager
def isolated(vm: Context, scope: Scope, sample_runs: list[SampleRun]) -> Iterator[int]:
    """Runs the ``with`` block in ``scope``, and then undoes its writes to the heap. Yields the
    heap's mark."""
    g, mark = vm.g, vm.heap.mark()
    outer = g.sample_runs, g.speculative, g.dry_run, g.loops
    g.sample_runs = sample_runs
    vm.depth += 1
    try:
        with g.within(scope):
            yield mark
    finally:
        vm.depth -= 1
        vm.heap.undo(mark)
        g.sample_runs, g.speculative, g.dry_run, g.loops = outer


def explore(
    vm: Context, scope: Scope, sample_runs: list[SampleRun], run: Callable[[], list[Any]]
) -> Path:
    with isolated(vm, scope, sample_runs) as mark:
        return Path(run(), vm.heap.changes(mark), scope, vm.g.sample_runs, vm.g.speculative)


def snapshot(vm: Context, path: Path, cells: Iterable[Cell]) -> list[AbstractValue]:
    """The abstract values of a path's results, followed by those of the contents of ``cells`` at
    its end."""
    with isolated(vm, path.scope, path.sample_runs):
        vm.heap.apply(path.changes)
        return [joining.describe(vm.heap, result) for result in path.results] + [
            joining.describe_content(vm.heap, cell) for cell in cells
        ]


def install(
    vm: Context,
    joined: Sequence[AbstractValue],
    cells: Sequence[Cell],
    values: list[Value],
    node: Any,
) -> list[Any]:
    """The inverse of :func:`snapshot`: updates ``cells`` and returns the results, given an ONNX
    value for each leaf."""
    supply, count = iter(values), len(joined) - len(cells)
    results = [joining.build(abstract, supply, node) for abstract in joined[:count]]
    for cell, abstract in zip(cells, joined[count:], strict=True):
        joining.assign(vm.heap, cell, abstract, supply, node)
    return results
