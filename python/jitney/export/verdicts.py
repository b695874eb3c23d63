"""Runs an exported file beside its original."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from jitney.comparison import difference, largest_error, lossy_difference
from jitney.engines.onnx import time_limit
from jitney.errors import InputError
from jitney.export.cases import Case
from jitney.model import Model
from jitney.probing import Values


@dataclass(frozen=True)
class Verdict:
    case: Case
    outcome: Literal["same", "refused", "wrong"]
    #: The calls that agreed.
    agreed: int
    error: float
    problem: str = ""

    @property
    def calls(self) -> Sequence[Values]:
        """Up to the one that did not agree."""
        return self.case.calls[: self.agreed + 1]


def judge(
    exported: Model, case: Case, answers: list[Values], lossy: bool, seconds: float
) -> Verdict:
    """A loop that waits for a value may end in the original and not here, so time is limited."""
    with time_limit(seconds) as limit:
        verdict = _compare(exported, case, answers, lossy)
    if verdict.outcome == "refused" and limit.terminate:
        return replace(verdict, outcome="wrong", problem=f"it does not end within {seconds:.0f} s")
    return verdict


def _compare(exported: Model, case: Case, answers: list[Values], lossy: bool) -> Verdict:
    stream, error = exported.stream(), 0.0
    for index, (inputs, expected) in enumerate(zip(case.calls, answers, strict=False)):
        try:
            actual = stream.infer(inputs)
        except InputError as refusal:
            return Verdict(case, "refused", index, error, str(refusal).split(") failed: ", 1)[-1])
        if list(actual) != list(expected):
            problem: str | None = f"it returns {list(actual)} instead of {list(expected)}"
        else:
            problem = (lossy_difference if lossy else difference)(actual, expected)
        if problem:
            return Verdict(case, "wrong", index, error, problem)
        error = max(error, largest_error(actual, expected))
    return Verdict(case, "same", len(answers), error)
