"""Probes: the test inputs on which two models are compared."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from jitney._native import native

Values = dict[str, Any]
Axis = tuple[str, int]  # An input's name, and the index of one of its dimensions.


def random_tensor(dtype: torch.dtype, shape: Sequence[int], seed: int = 0) -> torch.Tensor:
    """Floats are standard normal, and ``uint8`` covers its range. Other integers are 0 or 1, which
    are valid as token ids and as masks alike."""
    return native.random_tensor(dtype, list(shape), seed)


def resized(example: Values, axes: Sequence[Axis], size: int) -> Values:
    """Resizes ``axes`` by repeating or dropping slices, which keeps token ids valid."""
    changed = {name: example[name] for name, _ in axes}
    return example | native.resized(changed, list(axes), size)


@dataclass(frozen=True, eq=False)
class Probe:
    """A sequence of calls, which starts from the model's saved state."""

    label: str
    calls: tuple[Values, ...]
    #: The free dimensions that have another size than in the example.
    resizes: frozenset[str] = frozenset()
    #: Whether the probe differs from the example only in its tensors' values.
    same_form: bool = False


class Probes:
    """Generates probes from one example. Equal labels give the same object, so a probe can be a
    dict key.

    Args:
        nan: Whether some probes hold a NaN.
    """

    def __init__(self, example: Values, stateful: bool = False, nan: bool = False) -> None:
        self._example, self._stateful, self._nan = example, stateful, nan
        self._made: dict[str, Probe] = {}

    def all(self, free: Mapping[Axis, str], thresholds: Iterable[float] = ()) -> list[Probe]:
        """The example itself, then other sizes, other scalars and other values.

        Args:
            thresholds: Numbers that the model compares sizes, scalars or data with.
        """
        made = native.make_probes(
            self._example, list(free.items()), list(thresholds), self._stateful, self._nan
        )
        return [self._made.setdefault(probe.label, probe) for probe in map(_probe, made)]

    def proportional(self, free: Mapping[Axis, str]) -> list[Probe]:
        """Probes that double or halve an integer input together with one free dimension."""
        return list(map(_probe, native.proportional_probes(self._example, list(free.items()))))


def _probe(fields: tuple[str, list[Values], set[str], bool]) -> Probe:
    label, calls, resizes, same_form = fields
    return Probe(label, tuple(calls), frozenset(resizes), same_form)
