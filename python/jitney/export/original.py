"""Runs the original model, to learn which inputs it accepts and to get reference answers."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from jitney.errors import InputError
from jitney.export.script import rounding
from jitney.export.signals import ConversionFailed, PathRefused, Restart, Unsupported
from jitney.export.source import Source
from jitney.model import Model
from jitney.model.reference import subject_of
from jitney.torchscript.syntax import Node
from jitney.verify.checking import Subject, answers_to
from jitney.verify.comparison import difference
from jitney.verify.probes import Probe, Values

# On generated inputs, loops may run this many times as many iterations as on the example, and
# always this minimum.
_ITERATION_FACTOR, _MIN_ITERATIONS = 20, 500
_NOISY_RUNS = 4
_ROUNDING = "On that input the original's own answer depends on rounding"
_CANNOT_INTERPRET = (ConversionFailed, Restart, Unsupported)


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
        self._iteration_limit: int | None = None
        if source.has_loops and self._terminates([example]):
            self._iteration_limit = max(_ITERATION_FACTOR * self._vm.iterations, _MIN_ITERATIONS)

    def run(self, inputs: Values) -> Values:
        """Makes one call from the saved state. Raises :class:`InputError`."""
        if not self._terminates([inputs]):
            raise InputError("it runs for too long")
        return self._model.stream().infer(inputs)

    def answers(self, probe: Probe) -> list[Values]:
        """The answers to a probe's calls, up to the first call that the model refuses."""
        if probe not in self._answers:
            calls = probe.calls if self._terminates(probe.calls) else ()
            start = time.perf_counter()
            self._answers[probe] = answers_to(self.subject, calls)
            self.slowest = max(self.slowest, time.perf_counter() - start)
        return self._answers[probe]

    def sides_taken(self, probe: Probe, count: int) -> set[tuple[Node, bool]]:
        """The sides of branches that the first ``count`` calls of a probe take."""
        if (probe, count) not in self._sides:
            with self._vm.recording() as self._sides[probe, count]:
                self._terminates(probe.calls[:count], always=True)
        return self._sides[probe, count]

    def other_answers(self, calls: Sequence[Values]) -> Iterator[Any]:
        """Variants of the last call's answer that show its rounding noise: one with each operator
        computed in doubles, and one with noise in each operator's last bits."""
        with contextlib.suppress(PathRefused, *_CANNOT_INTERPRET):
            yield rounding.underflowed(self._dry_run_answer(calls, in_doubles=True))
            yield self._dry_run_answer(calls, torch.Generator().manual_seed(0))

    def sensitivity(self, calls: Sequence[Values], answer: Values) -> str | None:
        """Explains why another runtime may legitimately give a different answer to the last call,
        or returns None if it may not."""
        noise, self._vm.calls.tie = torch.Generator().manual_seed(0), None
        try:
            # If the plain dry run already differs, a difference says nothing about rounding.
            if difference(self._dry_run_answer(calls), answer):
                return None
            if difference(self._dry_run_answer(calls, in_doubles=True), answer) or any(
                difference(self._dry_run_answer(calls, noise), answer) for _ in range(_NOISY_RUNS)
            ):
                return _ROUNDING
        except PathRefused:
            return _ROUNDING
        except _CANNOT_INTERPRET:
            return None
        tie = self._vm.calls.tie
        return tie and f"{tie} is given equal values, whose order torch leaves open"

    def _dry_run_answer(
        self,
        calls: Sequence[Values],
        noise: torch.Generator | None = None,
        in_doubles: bool = False,
    ) -> Any:
        """The last call's answer from the interpreter, optionally with noise added to each
        operator's result or with each operator computed in doubles."""
        vm = self._vm
        vm.calls.noise, vm.calls.in_doubles, vm.iterations = noise, in_doubles, 0
        vm.max_iterations = len(calls) * (self._iteration_limit or float("inf"))
        try:
            return self._source.dry_run(vm, calls).results[-1]
        finally:
            vm.calls.noise, vm.calls.in_doubles = None, False

    def _terminates(self, calls: Sequence[Values], always: bool = False) -> bool:
        """Whether the calls finish within the iteration limit. A ``while`` loop may never end on
        generated inputs and torch cannot be interrupted, so they run in the interpreter first."""
        vm = self._vm
        if not (self._source.has_loops or always):
            return True
        vm.iterations = 0
        vm.max_iterations = len(calls) * (self._iteration_limit or float("inf"))
        try:
            self._source.dry_run(vm, calls)
        except (PathRefused, *_CANNOT_INTERPRET):
            return vm.iterations <= vm.max_iterations
        return True
