"""The inputs that an export is checked on, made from one example."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from jitney.checking import other_values
from jitney.probing import Axis, Values, resized

# Bounds on what the model's own constants may suggest.
_MAX_SIZE, _MAX_ELEMENTS, _MAX_SCALAR, _MAX_CALLS = 1024, 2**22, 4096, 70
_MAX_THRESHOLDS = 8


@dataclass(frozen=True, eq=False)
class Case:
    """Calls that follow one another, from the saved state."""

    label: str
    calls: tuple[Values, ...]
    #: The free dimensions that have another size than in the example.
    resizes: frozenset[str] = frozenset()
    #: Whether it differs from the example in its tensors' values alone.
    same_form: bool = False


class Cases:
    def __init__(self, example: Values, stateful: bool) -> None:
        self._example = example
        self._stateful = stateful
        self._generator = torch.Generator().manual_seed(0)
        self._made: dict[str, Case] = {}

    def all(self, free: Mapping[Axis, str], thresholds: Iterable[int | float]) -> list[Case]:
        """The example comes first. A case is the same object each time.

        Args:
            thresholds: Numbers that the model compares sizes, scalars or data with.
        """
        marks = sorted((t for t in thresholds if 1 < abs(t) < 2**31), key=abs)[:_MAX_THRESHOLDS]
        singles = [
            Case("the example", (self._example,), same_form=True),
            *self._sizes(free, marks),
            *self._scalars(free, marks),
            *self._values(marks),
        ]
        cases = list(self._repeated(singles, marks)) if self._stateful else singles
        return [self._made.setdefault(case.label, case) for case in cases]

    def resize(self, inputs: Values, axes: list[Axis], size: int) -> Values:
        """Repeated slices would hide a mix-up, and tie in a sort, so measured values are varied."""
        result = resized(inputs, axes, size)
        for name in {name for name, _ in axes}:
            x = result[name]
            if x.is_floating_point() and (x != x.round()).any():
                result[name] = x * (1 - torch.rand(x.shape, generator=self._generator) / 4).to(x)
        return result

    def scalars(self, thresholds: Iterable[int | float] = ()) -> Iterator[tuple[str, Any]]:
        """Other values for each input that is a number, or a list of them."""
        for name, value in self._example.items():
            near = [
                t
                for t in thresholds
                if isinstance(value, int | float) and abs(t) <= max(_MAX_SCALAR, 4 * abs(value))
            ]
            others: list[Any] = []
            if isinstance(value, bool):
                others = [not value]
            elif isinstance(value, int):
                around = [int(t) + step for t in near for step in (-1, 0, 1)]
                others = [value + 1, value - 1, 2 * value, value // 2, 0, 1, -1, *around]
            elif isinstance(value, float):
                nearby = [t * factor for t in near for factor in (0.75, 1.0, 1.25)]
                others = [value / 2, 2 * value + 0.25, -value, 0.0, 1.0, *nearby]
            elif isinstance(value, list) and value and not isinstance(value[0], str):
                others = [value[::-1], value + value[-1:], value[:-1] or value]
                others += [] if isinstance(value[0], bool) else [[item + 1 for item in value]]
            distinct = {repr(other): other for other in others if other != value}
            yield from ((name, other) for other in distinct.values())

    def _sizes(self, free: Mapping[Axis, str], marks: list[int | float]) -> Iterator[Case]:
        together = self._example
        for label in dict.fromkeys(free.values()):
            axes = [axis for axis in free if free[axis] == label]
            tensor = self._example[axes[0][0]]
            size = tensor.shape[axes[0][1]]
            around = [int(t) + step for t in marks for step in (-1, 0, 1) if t <= _MAX_SIZE]
            small = [n for n in around if tensor.numel() * n <= _MAX_ELEMENTS * size]
            for other in dict.fromkeys([size + 1, 2 * size, size // 2, 1, 2, size + 3, *small]):
                if other > 0 and other != size and size:
                    inputs = self.resize(self._example, axes, other)
                    yield Case(f"{label} = {other}", (inputs,), frozenset([label]))
            together = self.resize(together, axes, size + 2) if size else together
        by_size = defaultdict(list)
        for name, axis in free:
            by_size[self._example[name].shape[axis]].append((name, axis))
        for size, axes in by_size.items():
            labels = list(dict.fromkeys(free[axis] for axis in axes))
            for other in (2 * size, 1) if len(labels) > 1 and size else ():
                inputs = self.resize(self._example, axes, other)
                yield Case(f"{' = '.join(labels)} = {other}", (inputs,), frozenset(labels))
        if len(set(free.values())) > 1:
            yield Case(
                f"other sizes of {', '.join(dict.fromkeys(free.values()))}",
                (together,),
                frozenset(free.values()),
            )

    def _scalars(self, free: Mapping[Axis, str], marks: list[int | float]) -> Iterator[Case]:
        for name, value in self.scalars(marks):
            inputs = self._example | {name: value}
            yield Case(f"{name} = {value}", (inputs,))
            for label, size, scaled in self.in_proportion(name, value, free):
                yield Case(f"{name} = {value} and {label} = {size}", (scaled,), frozenset([label]))

    def in_proportion(
        self, name: str, value: Any, free: Mapping[Axis, str]
    ) -> Iterator[tuple[str, int, Values]]:
        """A size may have to follow a number, as a chunk's length follows its sample rate."""
        usual = self._example[name]
        if type(value) is not int or usual < 2 or value not in (2 * usual, usual // 2):
            return
        for label in dict.fromkeys(free.values()):
            axes = [axis for axis in free if free[axis] == label]
            if size := self._example[axes[0][0]].shape[axes[0][1]] * value // usual:
                yield label, size, self.resize(self._example | {name: value}, axes, size)

    def _values(self, marks: list[int | float]) -> Iterator[Case]:
        scales = [
            1e-3,
            *(sign * 4 * abs(t) for t in marks[-1:] if abs(t) > 255 for sign in (1, -1)),
        ]
        scaled = [
            self._example | {name: (x if scale == 1e-3 else x.abs() + 1) * scale}
            for name, x in self._example.items()
            if torch.is_tensor(x) and x.is_floating_point()
            for scale in scales
        ]
        for index, inputs in enumerate([*other_values(self._example), *scaled]):
            name = next((name for name, x in inputs.items() if x is not self._example[name]), "")
            yield Case(f"other values of {name} ({index + 1})", (inputs,), same_form=True)

    def _repeated(self, singles: list[Case], marks: list[int | float]) -> Iterator[Case]:
        for case in singles:
            yield Case(f"{case.label}, three times", case.calls * 3, case.resizes, case.same_form)
            if not case.same_form:
                calls = (self._example, *case.calls, *case.calls)
                yield Case(f"the example and then {case.label}", calls, case.resizes)
        # Long enough to fill a buffer, or for a counter to pass a limit.
        count = min(int(max([12, *marks])) + 3, _MAX_CALLS)
        varied = [
            {
                name: x * (1 - step / (2 * count))
                if torch.is_tensor(x) and x.is_floating_point()
                else x
                for name, x in self._example.items()
            }
            for step in range(count)
        ]
        yield Case(f"{count} calls", tuple(varied), same_form=True)
