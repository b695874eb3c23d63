"""Checks a candidate against its original on probes. runtime/verify does the work."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from jitney._native import native
from jitney.verify.comparison import Answer, flatten_answer
from jitney.verify.probes import Probe, Values

#: A model under test: a factory that returns a function to call the model from its saved state.
#: That function raises :class:`InputError` if the model rejects its inputs.
Subject = Callable[[], Callable[[Values], Any]]


@dataclass(frozen=True)
class Verdict:
    probe: Probe
    outcome: Literal["same", "refused", "wrong"]
    #: The number of calls that agreed.
    agreed: int
    #: The largest absolute error among those calls.
    error: float
    problem: str = ""

    @property
    def calls(self) -> Sequence[Values]:
        """The probe's calls, up to and including the first that did not agree."""
        return self.probe.calls[: self.agreed + 1]


def refusals_among(verdicts: Iterable[Verdict]) -> dict[str, list[str]]:
    """The labels of the probes that were refused, under each reason."""
    refusals: dict[str, list[str]] = {}
    for verdict in verdicts:
        if verdict.outcome == "refused":
            refusals.setdefault(verdict.problem, []).append(verdict.probe.label)
    return refusals


def answers_to(model: Subject, calls: Sequence[Values]) -> list[Any]:
    """The model's results for ``calls``, which stop at the first call that it rejects."""
    return native.answers_to(model, calls)


def check(
    candidate: Subject,
    probe: Probe,
    expected: Sequence[Any],
    *,
    original: Subject | None = None,
    perturb: Callable[[Sequence[Values]], Iterable[Any]] | None = None,
    rounds: bool = False,
    nan_spreads: bool = False,
) -> Verdict:
    """Runs the probe's calls on ``candidate``, one for each ``expected`` result, and compares them.

    Values near zero may differ by the original's own rounding noise. ``original`` and ``perturb``
    measure that noise, and are called only if the plain comparison fails.

    Args:
        original: Run on inputs whose last bits are perturbed.
        perturb: Returns other equally valid results for the last of the given calls.
        rounds: As for :func:`jitney.verify.comparison.difference`.
        nan_spreads: As for ``difference``, but it applies only after an input has held a NaN.
    """
    found = native.check(
        _flattened(candidate),
        list(probe.calls),
        [flatten_answer(result) for result in expected],
        original and _flattened(original),
        perturb and (lambda calls: [flatten_answer(other) for other in perturb(calls)]),
        rounds,
        nan_spreads,
    )
    return Verdict(probe, *found)


def _flattened(subject: Subject) -> Callable[[], Callable[[Values], Answer]]:
    def start() -> Callable[[Values], Answer]:
        call = subject()
        return lambda inputs: flatten_answer(call(inputs))

    return start
