"""Checks a candidate against its original on probes. runtime/verify does the work."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from jitney._native import native
from jitney.errors import InputError
from jitney.verify.comparison import Answer, flatten_answer
from jitney.verify.probes import Probe, Values

#: Starts a model from its saved state, and gives what calls it. A call that the model refuses
#: raises :class:`InputError`.
Subject = Callable[[], Callable[[Values], Any]]


@dataclass(frozen=True)
class Verdict:
    probe: Probe
    outcome: Literal["same", "refused", "wrong"]
    #: The number of calls that agreed.
    agreed: int
    #: The largest absolute error among them.
    error: float
    problem: str = ""

    @property
    def calls(self) -> Sequence[Values]:
        """Up to the one that did not agree."""
        return self.probe.calls[: self.agreed + 1]


def answers_to(model: Subject, calls: Sequence[Values]) -> list[Any]:
    """The results of the calls that the model takes, up to the first that it refuses."""
    call, answers = model(), []
    for inputs in calls:
        try:
            answers.append(call(inputs))
        except InputError:
            break
    return answers


def check(
    candidate: Subject,
    probe: Probe,
    expected: Sequence[Any],
    *,
    original: Subject | None = None,
    shake: Callable[[Sequence[Values]], Iterable[Any]] | None = None,
    rounds: bool = False,
    nan_spreads: bool = False,
) -> Verdict:
    """Makes as many of the probe's calls as there are ``expected`` results.

    Values near zero pass only within the original's own rounding noise. ``original`` and ``shake``
    measure that noise, and are called only where it can decide.

    Args:
        original: Is run on inputs whose last bits are changed.
        shake: Gives other rightful results for the last of some calls.
        rounds: As for :func:`jitney.verify.comparison.difference`.
        nan_spreads: Likewise, once an input has held a NaN.
    """
    found = native.check(
        _flattened(candidate),
        list(probe.calls),
        [flatten_answer(result) for result in expected],
        original and _flattened(original),
        shake and (lambda calls: [flatten_answer(other) for other in shake(calls)]),
        rounds,
        nan_spreads,
    )
    return Verdict(probe, *found)


def _flattened(subject: Subject) -> Callable[[], Callable[[Values], Answer]]:
    def start() -> Callable[[Values], Answer]:
        call = subject()
        return lambda inputs: flatten_answer(call(inputs))

    return start
