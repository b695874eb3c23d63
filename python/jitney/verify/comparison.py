"""Compares two results, and measures the error of a lossy one. runtime/verify implements the rules,
and docs/verification.md states them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from jitney._native import native
from jitney.common.nested import leaves

#: A result's values in order. Each is paired with its dict key, or with an empty name.
Answer = list[tuple[str, Any]]


def flatten_answer(result: Any) -> Answer:
    """Flattens a result of any structure into the list that the C++ verifier takes."""
    members = result.items() if isinstance(result, Mapping) else [("", result)]
    comparable = torch.Tensor | np.ndarray | np.generic | int | float | str
    return [
        (str(key), leaf if isinstance(leaf, comparable) else repr(leaf))
        for key, member in members
        for leaf in leaves(member)
    ]


def difference(
    actual: Any,
    expected: Any,
    *,
    perturbed: Iterable[Any] = (),
    rounds: bool = False,
    nan_spreads: bool = False,
) -> str | None:
    """Describes how two results differ, or returns ``None`` if they are the same.

    Args:
        perturbed: Other equally valid results of the original, such as one computed in float64.
            They measure its rounding noise, and are evaluated only if the plain comparison fails.
        rounds: The model rounds internally, so a relative error of 3% passes. Indices must still be
            equal.
        nan_spreads: ``actual`` may have a NaN where ``expected`` has a number.
    """
    return native.difference(
        flatten_answer(actual),
        flatten_answer(expected),
        rounds,
        nan_spreads,
        lambda: [flatten_answer(other) for other in perturbed],
    )


@dataclass(frozen=True)
class Loss:
    #: The error of the worst output. For floats it is the norm of the difference over the norm of
    #: the expected values, with small channels measured separately. For other types it is the
    #: fraction of values that differ.
    error: float
    #: The number of rows in the first output that looks like class scores: floats, shaped [classes]
    #: or [rows, classes].
    choices: int
    #: How many of those rows have a different top class.
    changed_choices: int


def measure_loss(actual: Sequence[Any], expected: Sequence[Any]) -> Loss:
    """Measures how far ``actual`` is from ``expected``. Both hold one result for each sample."""
    got, wanted = ([flatten_answer(result) for result in side] for side in (actual, expected))
    return Loss(*native.measure_loss(got, wanted))


def relative_error(actual: Sequence[Any], expected: Sequence[Any]) -> float:
    """The :attr:`Loss.error` of these results."""
    return measure_loss(actual, expected).error
