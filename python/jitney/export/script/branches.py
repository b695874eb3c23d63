"""Converts branches whose condition depends on data or sizes."""

from collections.abc import Callable
from typing import Any

from jitney.export.graph import sizes
from jitney.export.graph.value import Value
from jitney.export.script import joining, paths
from jitney.export.script.context import Context
from jitney.export.script.paths import Path
from jitney.export.signals import ModelRaises, PathRefused


def either(
    vm: Context,
    node: Any,
    condition: Value,
    run: Callable[[bool], list[Any]],
    any_rank: bool = False,
) -> list[Any]:
    """Converts ``run(True)`` and ``run(False)`` as the sides of a branch, and merges their results.
    If one side is refused, only the other is kept. Raises :class:`Unmergeable`."""
    g, mark = vm.g, sizes.serial()
    taken: dict[bool, Path] = {}
    stops: dict[bool, PathRefused] = {}
    for side in (True, False):
        sample_runs = [run_id for run_id in g.sample_runs if bool(condition.sample(run_id)) == side]

        def enter(side: bool = side, guessed: bool = not sample_runs) -> list[Any]:
            g.speculative |= guessed
            g.assume(condition, side)
            return run(side)

        try:
            taken[side] = paths.explore(vm, g.scope.child(), sample_runs or g.sample_runs, enter)
        except PathRefused as stop:
            stops[side] = stop
    if not taken:
        raise min(stops.values(), key=lambda stop: isinstance(stop, ModelRaises))
    if not stops:
        return _merge(vm, node, condition, taken[True], taken[False], mark, any_rank)

    (side, path), (reason,) = *taken.items(), stops.values()
    g.require(condition if side else ~condition, str(reason), isinstance(reason, ModelRaises))
    g.adopt(path.scope)
    g.sample_runs, g.speculative = path.sample_runs, path.speculative
    vm.heap.apply(path.changes)
    return path.results


def _merge(
    vm: Context, node: Any, condition: Value, then: Path, otherwise: Path, mark: int, any_rank: bool
) -> list[Any]:
    g, both = vm.g, (then, otherwise)
    cells = list(dict.fromkeys(then.changed(mark) + otherwise.changed(mark)))
    first, second = (paths.snapshot(vm, path, cells) for path in both)
    joined = [
        joining.join(a, b, any_rank=any_rank and index < len(then.results))
        for index, (a, b) in enumerate(zip(first, second, strict=True))
    ]
    leaves = [joining.leaves_of_all(joined, snapshot) for snapshot in (first, second)]
    for path, own in zip(both, leaves, strict=True):
        with g.within(path.scope):
            path.scope.outputs = [leaf.value(g) for leaf in own]
    values = g.branch(condition, then.scope, otherwise.scope)

    # Take each sample from the path that its run really took, not from a speculative one.
    real = [path for path in both if not path.speculative] or both
    owners = {run_id: leaves[path is otherwise] for path in real for run_id in path.sample_runs}
    g.sample_runs = [run_id for run_id in g.sample_runs if run_id in owners]
    g.speculative = all(path.speculative for path in both)
    sampled = [
        value.with_samples({run_id: own[index].sample(run_id) for run_id, own in owners.items()})
        for index, value in enumerate(values)
    ]
    if node is not None and node.kind == "prim::If" and not vm.in_decomposition:
        vm.branches.add(node)
    return paths.install(vm, joined, cells, sampled, node)
