"""Runs the model that is exported, to learn what it takes and to have its answers."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from jitney.errors import InputError
from jitney.export.script import rounding
from jitney.export.script.interpreter import Failed
from jitney.export.script.syntax import Node
from jitney.export.signals import Restart, Stop, Unsupported
from jitney.export.source import Source
from jitney.model import Model
from jitney.model.reference import subject_of
from jitney.verify.checking import Subject, answers_to
from jitney.verify.comparison import difference
from jitney.verify.probes import Probe, Values

# On made-up inputs, loops may run this many times as long as on the example, or at least so long.
_LONGER, _LONG_ENOUGH = 20, 500
_NOISY_RUNS = 4
_ROUNDING = "There the original's own answer depends on how its steps are rounded"
_CANNOT_FOLLOW = (Failed, Restart, Unsupported)


class Original:
    def __init__(self, model: Model, source: Source, example: Values) -> None:
        self._model, self._source = model, source
        self.signature = model.signature
        self.subject: Subject = subject_of(model)
        self._vm = source.interpreter()
        self._answers: dict[Probe, list[Values]] = {}
        self._sides: dict[tuple[Probe, int], set[tuple[Node, bool]]] = {}
        #: The seconds that the longest probe has taken.
        self.slowest = 0.0
        self._allowance: int | None = None
        if source.has_loops and self._ends([example]):
            self._allowance = max(_LONGER * self._vm.iterations, _LONG_ENOUGH)

    def run(self, inputs: Values) -> Values:
        """One call from the saved state. Raises :class:`InputError`."""
        if not self._ends([inputs]):
            raise InputError("it runs for too long")
        return self._model.stream().infer(inputs)

    def answers(self, probe: Probe) -> list[Values]:
        """To the calls that the model takes, up to the first that it does not."""
        if probe not in self._answers:
            calls = probe.calls if self._ends(probe.calls) else ()
            start = time.perf_counter()
            self._answers[probe] = answers_to(self.subject, calls)
            self.slowest = max(self.slowest, time.perf_counter() - start)
        return self._answers[probe]

    def sides_taken(self, probe: Probe, count: int) -> set[tuple[Node, bool]]:
        """The sides of branches that the first calls of a probe take."""
        if (probe, count) not in self._sides:
            with self._vm.recording() as self._sides[probe, count]:
                self._ends(probe.calls[:count], always=True)
        return self._sides[probe, count]

    def other_answers(self, calls: Sequence[Values]) -> Iterator[Any]:
        """The last answer with each step computed in doubles, and with its last bits changed."""
        with contextlib.suppress(Stop, *_CANNOT_FOLLOW):
            yield rounding.underflowed(self._rehearsed(calls, in_doubles=True))
            yield self._rehearsed(calls, torch.Generator().manual_seed(0))

    def sensitivity(self, calls: Sequence[Values], answer: Values) -> str | None:
        """Why another runtime may rightly give another last answer, if it may."""
        noise, self._vm.calls.tie = torch.Generator().manual_seed(0), None
        try:
            # Unless the rehearsal itself is faithful, a difference says nothing of rounding.
            if difference(self._rehearsed(calls), answer):
                return None
            if difference(self._rehearsed(calls, in_doubles=True), answer) or any(
                difference(self._rehearsed(calls, noise), answer) for _ in range(_NOISY_RUNS)
            ):
                return _ROUNDING
        except Stop:
            return _ROUNDING
        except _CANNOT_FOLLOW:
            return None
        tie = self._vm.calls.tie
        return tie and f"{tie} is given equal values, whose order torch leaves open"

    def _rehearsed(
        self,
        calls: Sequence[Values],
        noise: torch.Generator | None = None,
        in_doubles: bool = False,
    ) -> Any:
        """The last answer, perhaps with noise in each step, or with each computed in doubles."""
        vm = self._vm
        vm.calls.noise, vm.calls.in_doubles, vm.iterations = noise, in_doubles, 0
        vm.max_iterations = len(calls) * (self._allowance or float("inf"))
        try:
            return self._source.rehearse(vm, calls).results[-1]
        finally:
            vm.calls.noise, vm.calls.in_doubles = None, False

    def _ends(self, calls: Sequence[Values], always: bool = False) -> bool:
        """A `while` may never end on made-up values, and torch cannot be interrupted."""
        vm = self._vm
        if not (self._source.has_loops or always):
            return True
        vm.iterations = 0
        vm.max_iterations = len(calls) * (self._allowance or float("inf"))
        try:
            self._source.rehearse(vm, calls)
        except (Stop, *_CANNOT_FOLLOW):
            return vm.iterations <= vm.max_iterations
        return True
