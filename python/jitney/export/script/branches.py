"""Branches that depend on data or sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jitney.export.graph import sizes
from jitney.export.graph.value import Value
from jitney.export.script import forms, paths
from jitney.export.script.paths import Path
from jitney.export.signals import Raised, Stop

if TYPE_CHECKING:
    from jitney.export.script.interpreter import Interpreter


def either(
    vm: Interpreter,
    node: Any,
    condition: Value,
    run: Callable[[bool], list[Any]],
    any_rank: bool = False,
) -> list[Any]:
    """The results of ``run(True)`` or of ``run(False)``. Raises :class:`Unmergeable`."""
    g, mark = vm.g, sizes.serial()
    taken: dict[bool, Path] = {}
    stops: dict[bool, Stop] = {}
    for side in (True, False):
        worlds = [world for world in g.worlds if bool(condition.sample(world)) == side]

        def enter(side: bool = side, guessed: bool = not worlds) -> list[Any]:
            g.speculative |= guessed
            g.assume(condition, side)
            return run(side)

        try:
            taken[side] = paths.explore(vm, g.scope.child(), worlds or g.worlds, enter)
        except Stop as stop:
            stops[side] = stop
    if not taken:
        raise min(stops.values(), key=lambda stop: isinstance(stop, Raised))
    if not stops:
        return _merge(vm, node, condition, taken[True], taken[False], mark, any_rank)

    (side, path), (reason,) = *taken.items(), stops.values()
    g.require(condition if side else ~condition, str(reason), isinstance(reason, Raised))
    g.adopt(path.scope)
    g.worlds, g.speculative = path.worlds, path.speculative
    vm.heap.apply(path.changes)
    return path.results


def _merge(
    vm: Interpreter,
    node: Any,
    condition: Value,
    then: Path,
    otherwise: Path,
    mark: int,
    any_rank: bool,
) -> list[Any]:
    g, both = vm.g, (then, otherwise)
    cells = list(dict.fromkeys(then.changed(mark) + otherwise.changed(mark)))
    first, second = (paths.snapshot(vm, path, cells) for path in both)
    joined = [
        forms.join(a, b, any_rank=any_rank and index < len(then.results))
        for index, (a, b) in enumerate(zip(first, second, strict=True))
    ]
    leaves = [forms.unbundle(joined, snapshot) for snapshot in (first, second)]
    for path, own in zip(both, leaves, strict=True):
        with g.within(path.scope):
            path.scope.outputs = [leaf.value(g) for leaf in own]
    values = g.branch(condition, then.scope, otherwise.scope)

    # Where a world took one path, what it was only tried on in the other does not count.
    real = [path for path in both if not path.speculative] or both
    owners = {world: leaves[path is otherwise] for path in real for world in path.worlds}
    g.worlds = [world for world in g.worlds if world in owners]
    g.speculative = all(path.speculative for path in both)
    sampled = [
        value.with_samples({world: own[index].sample(world) for world, own in owners.items()})
        for index, value in enumerate(values)
    ]
    if node is not None and node.kind == "prim::If" and not vm.in_recipe:
        vm.branches.add(node)
    return paths.install(vm, joined, cells, sampled, node)
