"""Records the original's answers, to check the files that are derived from it."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jitney._native import native
from jitney.errors import Error
from jitney.model.model import Model
from jitney.verify.checking import Subject, answers_to, check
from jitney.verify.comparison import Loss, difference, measure_loss
from jitney.verify.probes import Probe, Probes

_MAX_VALUE_PROBES = 4


def subject_of(model: Model) -> Subject:
    return lambda: model.stream().infer


def perturbed_subject_of(original: Callable[[], Model]) -> Subject:
    """A model with the last bits of its weights changed, which shows its rounding noise even if its
    inputs are integers. ``original`` gives it with ``optimize=False``, once it is needed."""
    perturbed = functools.cache(lambda: original()._handle.perturbed())
    return lambda: Model(perturbed().clone()).infer


@dataclass(frozen=True)
class Reference:
    answers: list[tuple[Probe, list[Any]]]
    #: Whether the original rounds to integers internally.
    rounds: bool

    @classmethod
    def of(cls, original: Model) -> "Reference":
        """Records the answers of ``original``, which must be loaded with ``optimize=False``."""
        free = original.signature.free_axes(original.example)
        first, *others = Probes(original.example, original.stateful).all(free)
        call = subject_of(original)()
        answers = [(first, [call(inputs) for inputs in first.calls])]
        if difference(answers_to(subject_of(original), first.calls), answers[0][1]):
            raise Error("its answers are random, so nothing can be checked against it")
        values = itertools.islice((probe for probe in others if probe.same_form), _MAX_VALUE_PROBES)
        for probe in [*(probe for probe in others if not probe.same_form), *values]:
            if taken := answers_to(subject_of(original), probe.calls):
                answers.append((probe, taken))
        return cls(answers, any(map(native.rounds_to_integers, original.info.operators)))

    def check(self, model: Model, lossy: bool, original: Model | None = None) -> Loss:
        """Returns the loss of ``model`` on the example. Raises if it rejects a probe or, unless it
        is ``lossy``, gives a wrong answer.

        Args:
            original: Used to measure the rounding noise that is allowed in values near zero.
        """
        subject = None if original is None else perturbed_subject_of(lambda: original)
        for probe, expected in self.answers:
            verdict = check(
                subject_of(model), probe, expected, original=subject, rounds=self.rounds
            )
            if verdict.outcome == "refused":
                raise Error(f"it refuses {probe.label}: {verdict.problem}")
            if verdict.outcome == "wrong" and not lossy:
                raise Error(f"on {probe.label}, {verdict.problem}")
        example, expected = self.answers[0]
        return measure_loss(answers_to(subject_of(model), example.calls), expected)
