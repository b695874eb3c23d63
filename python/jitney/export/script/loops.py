"""Loops whose length depends on data or sizes."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jitney.export.graph import sizes
from jitney.export.graph.value import Value, World
from jitney.export.script import forms, paths
from jitney.export.script.forms import Form
from jitney.export.script.heap import Cell
from jitney.export.script.paths import Path
from jitney.export.script.syntax import Node
from jitney.export.signals import Stop, Unmergeable

if TYPE_CHECKING:
    from jitney.export.script.interpreter import Interpreter

# Iterations of one world that give the body samples: the first two, and any that take a new path.
_MAX_SAMPLED = 6
# A loop that no world really enters may never end on the samples that it is tried with.
_MAX_GUESSED = 1000
_MAX_TRIALS = 12


@dataclass
class _Rehearsal:
    """The loop as one world runs it."""

    before: dict[int, Path]  # Some iterations, by number.
    end: Path


class Loop:
    """Converts the iterations from ``start`` on. Raises :class:`Unmergeable` if what the loop
    carries changes in kind or rank."""

    def __init__(
        self, vm: Interpreter, node: Node, start: int, count: Any, going: Any, carried: list[Any]
    ) -> None:
        self._vm, self._g, self._node = vm, vm.g, node
        self._start, self._count, self._going = start, count, going
        self._entry = Path(carried, {}, vm.g.scope, vm.g.worlds, vm.g.speculative)
        self._cells: list[Cell] = []
        self._mark = sizes.serial()
        self._rehearsals: dict[World, _Rehearsal] = {}

    def convert(self) -> list[Any]:
        vm, g = self._vm, self._g
        self._rehearse_all()
        joined = self._first_guess()
        # The forms only ever widen. Cells that may alias show after a second pass.
        for trial in range(_MAX_TRIALS):
            body = self._run_body(joined)
            known = len(self._cells)
            self._cells += [cell for cell in body.changed(self._mark) if cell not in self._cells]
            widened = [*joined, *paths.snapshot(vm, self._entry, self._cells)[len(joined) :]]
            going, *left = paths.snapshot(vm, body, self._cells)
            widened = [
                forms.join(a, b).older_than(self._mark) for a, b in zip(widened, left, strict=True)
            ]
            stable = [form.outline() for form in widened] == [form.outline() for form in joined]
            if trial > 0 and stable and known == len(self._cells):
                break
            joined = widened
        else:
            raise Unmergeable("what the loop carries does not settle")

        with g.within(body.scope):
            body.scope.outputs = [
                g.cast(going.held, body.scope.inputs[1].dtype),
                *(leaf.value(g) for leaf in forms.unbundle(widened, left)),
            ]
        entering = forms.unbundle(widened, paths.snapshot(vm, self._entry, self._cells))
        outputs = [leaf.variable(g) for leaf in entering]
        initial = [leaf.value(g) for leaf in entering]
        g.end_loop(body.scope, self._count - self._start, self._going, initial, outputs)
        g.worlds = list(self._rehearsals)
        ends = {world: rehearsal.end for world, rehearsal in self._rehearsals.items()}
        values = self._with_samples(outputs, widened, ends)
        return paths.install(vm, widened, self._cells, values, self._node)

    def _rehearse_all(self) -> None:
        problem: Stop | None = None
        for world in self._g.worlds:
            try:
                self._rehearsals[world] = self._rehearse(world)
            except Stop as stop:
                problem = stop
        if problem is not None and not self._rehearsals:
            raise Stop(str(problem))

    def _rehearse(self, world: World) -> _Rehearsal:
        vm, g = self._vm, self._g
        before: dict[int, Path] = {}
        with paths.aside(vm, g.scope.child(), [world]) as mark:
            g.rehearsal = world
            going, carried = self._going, self._entry.results

            def now() -> Path:
                return Path(carried, vm.heap.changes(mark), g.scope, [world], False)

            seen: set[Any] = set()
            for index in itertools.count(self._start):
                if not (g.known(going) and index < g.known(self._count)):
                    break
                if g.speculative and index > _MAX_GUESSED:
                    raise Stop(f"the loop at {self._node.place()} was not exported")
                state = now() if len(before) < _MAX_SAMPLED and index < _MAX_GUESSED else None
                with vm.recording() as taken:
                    going, *carried = vm.run_block(self._node.blocks[0], [index, *carried])
                if state is not None and (len(before) < 2 or not taken <= seen):
                    before[index] = state
                seen |= taken
            return _Rehearsal(before, now())

    def _first_guess(self) -> list[Form]:
        """What the rehearsals changed, with the shapes that it has on entry."""
        runs = [[*r.before.values(), r.end] for r in self._rehearsals.values()]
        # A rehearsal also replaces what it reads with its samples, which is no change.
        written = self._vm.heap.written
        self._cells = list(
            dict.fromkeys(c for run in runs for c in run[-1].changed(self._mark) if c in written)
        )
        joined = paths.snapshot(self._vm, self._entry, self._cells)
        for path in itertools.chain(*runs):
            seen = paths.snapshot(self._vm, path, self._cells)
            joined = [
                forms.join(*pair, keep_shapes=True) for pair in zip(joined, seen, strict=True)
            ]
        return joined

    def _run_body(self, joined: list[Form]) -> Path:
        vm, g = self._vm, self._g
        states = {
            (*world, index): state
            for world, rehearsal in self._rehearsals.items()
            for index, state in rehearsal.before.items()
        }
        guessed = not states
        if guessed:
            states = {(*world, self._start): self._entry for world in self._rehearsals}
        scope, iteration = g.begin_loop()
        scope.inputs += [leaf.variable(g) for leaf in forms.unbundle(joined)]
        values = self._with_samples(scope.inputs[2:], joined, states)

        def run() -> list[Any]:
            g.speculative |= guessed
            g.loops = (*g.loops, self._node)
            index = (iteration + self._start).with_samples({world: world[-1] for world in states})
            carried = paths.install(vm, joined, self._cells, values, self._node)
            return vm.run_block(self._node.blocks[0], [index, *carried], last_resort=True)

        return paths.explore(vm, scope, list(states), run)

    def _with_samples(
        self, values: list[Value], joined: list[Form], states: dict[World, Path]
    ) -> list[Value]:
        leaves = {
            world: forms.unbundle(joined, paths.snapshot(self._vm, state, self._cells))
            for world, state in states.items()
        }
        return [
            value.with_samples({world: own[index].sample(world) for world, own in leaves.items()})
            for index, value in enumerate(values)
        ]
