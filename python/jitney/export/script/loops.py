"""Converts loops whose length depends on data or sizes."""

import itertools
from dataclasses import dataclass
from typing import Any

from jitney.export.graph import sizes
from jitney.export.graph.value import SampleRun, Value
from jitney.export.script import joining, paths
from jitney.export.script.context import Context
from jitney.export.script.heap import Cell
from jitney.export.script.joining import AbstractValue
from jitney.export.script.paths import Path
from jitney.export.signals import PathRefused, Unmergeable
from jitney.torchscript.syntax import Node

# The most iterations of one sample run that give the body its samples. They are the first two, and
# any that take a new path.
_MAX_SAMPLED_ITERATIONS = 6
# Limits a loop in a speculative branch, which may never end on inputs that were not meant for it.
_MAX_SPECULATIVE_ITERATIONS = 1000
_MAX_PASSES = 12


@dataclass
class _DryRun:
    """A dry run of the loop on one sample run's values."""

    before: dict[int, Path]  # The state before some of the iterations, by number.
    end: Path


class Loop:
    """Converts the iterations from ``start`` on. Raises :class:`Unmergeable` if a carried value
    changes its type or rank."""

    def __init__(
        self, vm: Context, node: Node, start: int, count: Any, condition: Any, carried: list[Any]
    ) -> None:
        self._vm, self._g, self._node = vm, vm.g, node
        self._start, self._count, self._condition = start, count, condition
        self._entry = Path(carried, {}, vm.g.scope, vm.g.sample_runs, vm.g.speculative)
        self._cells: list[Cell] = []
        self._mark = sizes.serial()
        self._dry_runs: dict[SampleRun, _DryRun] = {}

    def convert(self) -> list[Any]:
        vm, g = self._vm, self._g
        self._dry_run_all()
        joined = self._first_guess()
        # Iterate to a fixed point: the abstract values only ever widen. At least two passes are
        # needed, to find the cells that may alias.
        for trial in range(_MAX_PASSES):
            body = self._run_body(joined)
            known = len(self._cells)
            self._cells += [cell for cell in body.changed(self._mark) if cell not in self._cells]
            widened = [*joined, *paths.snapshot(vm, self._entry, self._cells)[len(joined) :]]
            condition, *left = paths.snapshot(vm, body, self._cells)
            widened = [
                joining.join(a, b).forget_sizes_after(self._mark)
                for a, b in zip(widened, left, strict=True)
            ]
            stable = [abstract.outline() for abstract in widened] == [
                abstract.outline() for abstract in joined
            ]
            if trial > 0 and stable and known == len(self._cells):
                break
            joined = widened
        else:
            raise Unmergeable("the types of the loop's variables keep changing")

        with g.within(body.scope):
            body.scope.outputs = [
                g.cast(condition.held, body.scope.inputs[1].dtype),
                *(leaf.value(g) for leaf in joining.leaves_of_all(widened, left)),
            ]
        entering = joining.leaves_of_all(widened, paths.snapshot(vm, self._entry, self._cells))
        outputs = [leaf.variable(g) for leaf in entering]
        initial = [leaf.value(g) for leaf in entering]
        g.end_loop(body.scope, self._count - self._start, self._condition, initial, outputs)
        g.sample_runs = list(self._dry_runs)
        ends = {run_id: dry_run.end for run_id, dry_run in self._dry_runs.items()}
        values = self._with_samples(outputs, widened, ends)
        return paths.install(vm, widened, self._cells, values, self._node)

    def _dry_run_all(self) -> None:
        problem: PathRefused | None = None
        for run_id in self._g.sample_runs:
            try:
                self._dry_runs[run_id] = self._dry_run(run_id)
            except PathRefused as stop:
                problem = stop
        if problem is not None and not self._dry_runs:
            raise PathRefused(str(problem))

    def _dry_run(self, run_id: SampleRun) -> _DryRun:
        vm, g = self._vm, self._g
        before: dict[int, Path] = {}
        with paths.isolated(vm, g.scope.child(), [run_id]) as mark:
            g.dry_run = run_id
            condition, carried = self._condition, self._entry.results

            def now() -> Path:
                return Path(carried, vm.heap.changes(mark), g.scope, [run_id], False)

            seen: set[Any] = set()
            for index in itertools.count(self._start):
                if not (g.known(condition) and index < g.known(self._count)):
                    break
                if g.speculative and index > _MAX_SPECULATIVE_ITERATIONS:
                    raise PathRefused(f"the loop at {self._node.location()} was not exported")
                state = (
                    now()
                    if len(before) < _MAX_SAMPLED_ITERATIONS and index < _MAX_SPECULATIVE_ITERATIONS
                    else None
                )
                with vm.recording() as taken:
                    condition, *carried = vm.run_block(self._node.blocks[0], [index, *carried])
                if state is not None and (len(before) < 2 or not taken <= seen):
                    before[index] = state
                seen |= taken
            return _DryRun(before, now())

    def _first_guess(self) -> list[AbstractValue]:
        """The abstract values of all that the dry runs changed, with their shapes on entry to the
        loop."""
        runs = [[*r.before.values(), r.end] for r in self._dry_runs.values()]
        # A dry run also replaces the cells that it reads with their samples, which is not a write.
        written = self._vm.heap.written
        self._cells = list(
            dict.fromkeys(c for run in runs for c in run[-1].changed(self._mark) if c in written)
        )
        joined = paths.snapshot(self._vm, self._entry, self._cells)
        for path in itertools.chain(*runs):
            seen = paths.snapshot(self._vm, path, self._cells)
            joined = [
                joining.join(*pair, keep_shapes=True) for pair in zip(joined, seen, strict=True)
            ]
        return joined

    def _run_body(self, joined: list[AbstractValue]) -> Path:
        vm, g = self._vm, self._g
        states = {
            (*run_id, index): state
            for run_id, dry_run in self._dry_runs.items()
            for index, state in dry_run.before.items()
        }
        speculative = not states
        if speculative:
            states = {(*run_id, self._start): self._entry for run_id in self._dry_runs}
        scope, iteration = g.begin_loop()
        scope.inputs += [leaf.variable(g) for leaf in joining.leaves_of_all(joined)]
        values = self._with_samples(scope.inputs[2:], joined, states)

        def run() -> list[Any]:
            g.speculative |= speculative
            g.loops = (*g.loops, self._node)
            index = (iteration + self._start).with_samples(
                {run_id: run_id[-1] for run_id in states}
            )
            carried = paths.install(vm, joined, self._cells, values, self._node)
            return vm.run_block(self._node.blocks[0], [index, *carried], last_resort=True)

        return paths.explore(vm, scope, list(states), run)

    def _with_samples(
        self, values: list[Value], joined: list[AbstractValue], states: dict[SampleRun, Path]
    ) -> list[Value]:
        leaves = {
            run_id: joining.leaves_of_all(joined, paths.snapshot(self._vm, state, self._cells))
            for run_id, state in states.items()
        }
        return [
            value.with_samples(
                {run_id: own[index].sample(run_id) for run_id, own in leaves.items()}
            )
            for index, value in enumerate(values)
        ]
