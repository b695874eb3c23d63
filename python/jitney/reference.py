"""The original's answers, which whatever is made from it must give."""

import itertools
from dataclasses import dataclass
from typing import Any

from jitney.comparison import difference, lossy_difference, relative_error
from jitney.errors import Error, InputError
from jitney.export.cases import Case, Cases
from jitney.model import Model

_MAX_VALUE_CASES = 4


@dataclass(frozen=True)
class Reference:
    answers: list[tuple[Case, list[Any]]]
    #: Whether the original rounds to integers inside.
    rounds: bool

    @classmethod
    def of(cls, original: Model) -> "Reference":
        free = {
            (spec.name, axis): label
            for spec in original.signature.inputs
            for axis, label in enumerate(spec.shape or ())
            if isinstance(label, str) and spec.type == "Tensor" and spec.name in original.example
        }
        first, *others = Cases(original.example, original.stateful).all(free, [])
        values = itertools.islice((case for case in others if case.same_form), _MAX_VALUE_CASES)
        answers = [(first, _run(original, first))]
        if difference(_run(original, first), answers[0][1]):
            raise Error("its answers are random, so nothing can be checked against it")
        for case in [*(case for case in others if not case.same_form), *values]:
            try:
                answers.append((case, _run(original, case)))
            except InputError:
                continue
        return cls(answers, any("quantize" in name for name in original.info.operators))

    def check(self, model: Model, lossy: bool) -> float:
        """Gives the error on the example, and raises if an answer is missing or wrong."""
        errors = []
        for case, expected in self.answers:
            try:
                actual = _run(model, case)
            except InputError as error:
                cause = str(error).rpartition(" failed: ")[2]
                raise Error(f"it refuses {case.label}: {cause}") from None
            compare = lossy_difference if self.rounds else difference
            if not lossy and (problem := compare(actual, expected)):
                raise Error(f"on {case.label}, {problem}")
            errors.append(relative_error(actual, expected))
        return errors[0]


def _run(model: Model, case: Case) -> list[Any]:
    stream = model.stream()
    return [stream.infer(inputs) for inputs in case.calls]
