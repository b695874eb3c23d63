"""What "the same answer" means, and how far a lossy one is from it. The rules are those of
runtime/verify, and docs/verification.md states them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from jitney._native import native
from jitney.common.nested import leaves

#: A result's values in order, each with its key or with no name.
Answer = list[tuple[str, Any]]


def flatten_answer(result: Any) -> Answer:
    """Takes a result of any structure."""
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
    shaken: Iterable[Any] = (),
    rounds: bool = False,
    nan_spreads: bool = False,
) -> str | None:
    """How two results differ, or ``None`` if they are the same.

    Args:
        shaken: Other results that the original has an equal right to, such as one computed in
            float64. They show its rounding noise, and are read only if that can decide.
        rounds: The model rounds inside, so a relative error of 3% passes. Indices must be equal.
        nan_spreads: ``actual`` may have a NaN where ``expected`` has a number.
    """
    return native.difference(
        flatten_answer(actual),
        flatten_answer(expected),
        rounds,
        nan_spreads,
        lambda: [flatten_answer(other) for other in shaken],
    )


@dataclass(frozen=True)
class Loss:
    #: The largest among the outputs. For floats it is the norm of the difference over that of the
    #: expected values, with small channels measured by themselves. Otherwise it is the share of
    #: values that differ.
    error: float
    #: The rows of the first output that may hold scores: floats, as [classes] or [rows, classes].
    choices: int
    #: How many of those rows have their largest value at another class.
    changed_choices: int


def measure_loss(actual: Sequence[Any], expected: Sequence[Any]) -> Loss:
    """Takes one result for each sample."""
    got, wanted = ([flatten_answer(result) for result in side] for side in (actual, expected))
    return Loss(*native.measure_loss(got, wanted))


def relative_error(actual: Sequence[Any], expected: Sequence[Any]) -> float:
    """The :attr:`Loss.error` of these results."""
    return measure_loss(actual, expected).error
