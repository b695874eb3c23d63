"""Finds a model's free dimensions, by running it on resized copies of one example."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from jitney.errors import InputError
from jitney.verify.comparison import difference
from jitney.verify.probes import Axis, Values, resized

Sizes = dict[Axis, int]

#: Runs the model. Raises :class:`InputError` if the model rejects the inputs, and :class:`Mismatch`
#: if it accepts them but its saved copy gives another answer.
Run = Callable[[Values], Values]

# Bounds the search for axes that can only change together.
_MAX_GROUPS = 64


class Mismatch(Exception):
    """A saved model does not give its original's answer."""


class DimensionSearch:
    """Runs a model at other sizes. A group is a list of axes that must change size together."""

    def __init__(self, run: Run, example: Values) -> None:
        self._run = run
        self._example = example
        self._sizes = _sizes(example)
        self.outputs = run(example)
        # The input and output sizes of each successful run.
        self._runs = [(self._sizes, _sizes(self.outputs))]
        # For each group that was tried, the sizes above 1 that the model accepted.
        self._accepted: dict[frozenset[Axis], list[int]] = {}

    def find_free(self) -> dict[Axis, str]:
        """Maps each axis that can change size to the name of its dimension."""
        groups = []
        for size in dict.fromkeys(self._sizes.values()):
            alike = [axis for axis in self._sizes if self._sizes[axis] == size]
            groups += self._merged(self._groups_among(alike))
        order = list(self._sizes).index
        groups = sorted((sorted(group, key=order) for group in groups), key=lambda g: order(g[0]))
        batch = self._batch_among(groups)
        return {
            axis: "batch" if group is batch else f"{group[0][0]}_dim{group[0][1]}"
            for group in groups
            for axis in group
        }

    def can_change(self, group: Sequence[Axis]) -> bool:
        return bool(self._accepted_sizes(group))

    def output_name(self, axis: Axis, free: Mapping[Axis, str]) -> str | None:
        """The dimension name for an output's axis, or ``None`` if its size is fixed."""
        runs = [run for run in self._runs if _is_consistent(run[0], free)]
        seen = [outputs.get(axis) for _, outputs in runs]
        if len(set(seen)) == 1:
            return None
        for source, name in free.items():
            if seen == [inputs[source] for inputs, _ in runs]:
                return name
        return f"{axis[0]}_dim{axis[1]}"

    def _accepted_sizes(self, group: Sequence[Axis]) -> list[int]:
        key, size = frozenset(group), self._sizes[group[0]]
        if key in self._accepted:
            return self._accepted[key]
        self._accepted[key], runs = [], {}
        # Some models accept only multiples of a stride, or nothing longer than the example.
        for other in dict.fromkeys([size + 1, 2 * size, size // 2, 1] if size else []):
            if other in (0, size):
                continue
            inputs = resized(self._example, group, other)
            try:
                runs[other] = _sizes(inputs), _sizes(self._run(inputs))
            except InputError:
                continue
            except Mismatch:
                return []
        # Size 1 alone proves nothing, since it broadcasts against any other.
        self._accepted[key] = [other for other in runs if other > 1]
        self._runs += runs.values() if self._accepted[key] else []
        return self._accepted[key]

    def _attempt(self, inputs: Values) -> Values | None:
        try:
            return self._run(inputs)
        except (InputError, Mismatch):
            return None

    def _groups_among(self, alike: list[Axis]) -> list[list[Axis]]:
        """The smallest groups that can change, among axes of one size."""
        groups = [[axis] for axis in alike if self.can_change([axis])]
        left = [axis for axis in alike if [axis] not in groups]
        for group in itertools.islice(_candidate_groups(left), _MAX_GROUPS):
            if set(group) <= set(left) and self.can_change(group):
                groups.append(group)
                left = [axis for axis in left if axis not in group]
        # An axis may be able to grow only together with axes that can also grow alone. For example,
        # token ids need a mask that is at least as long.
        for group in [*_by_position(left), *([axis] for axis in left)]:
            if not set(group) <= set(left):
                continue
            beside = [g for g in groups if any(axis[1] == group[0][1] for axis in g)]
            for partners in [*([g] for g in groups), *([beside] if len(beside) > 1 else [])]:
                if self.can_change(joined := [*itertools.chain(*partners), *group]):
                    groups = [g for g in groups if g not in partners] + [joined]
                    left = [axis for axis in left if axis not in group]
                    break
        return groups

    def _merged(self, groups: list[list[Axis]]) -> list[list[Axis]]:
        """Merges groups that seem independent only because a size of 1 broadcasts, or because the
        model ignores the excess of the longer input."""
        merged: list[list[Axis]] = []
        for group in groups:
            twin = next((other for other in merged if self._are_tied(other, group)), None)
            if twin is None:
                merged.append(list(group))
            else:
                twin += group
        return merged

    def _are_tied(self, first: list[Axis], second: list[Axis]) -> bool:
        if {name for name, _ in first} & {name for name, _ in second}:
            return False
        size = self._sizes[first[0]]
        both_grow = all(
            max(self._accepted_sizes(group), default=0) > size for group in (first, second)
        )
        if (size > 1 and both_grow) or not self.can_change(first + second):
            return False
        other = self._accepted_sizes(first + second)[0]
        sizes = (other, size) if size > 1 else (other, 2 * other)
        unequal = [
            self._attempt(resized(resized(self._example, first, a), second, b)) is not None
            for a, b in (sizes, sizes[::-1])
        ]
        # If only one order of sizes works, axes at different positions are more likely an upper
        # bound on each other than one dimension.
        same_position = {index for _, index in first} & {index for _, index in second}
        return not (all(unequal) if same_position else any(unequal))

    def _batch_among(self, groups: list[list[Axis]]) -> list[Axis] | None:
        """Finds the batch dimension: it is the first axis of some input, appears in the most
        inputs, and holds samples that do not affect each other."""
        leading = [group for group in groups if any(index == 0 for _, index in group)]
        most = max(map(len, leading), default=0)
        return next(
            (g for g in leading if len(g) == most and self._samples_are_independent(g)), None
        )

    def _samples_are_independent(self, group: list[Axis]) -> bool:
        """Whether the output for the last slice is independent of the slices before it."""
        size = self._accepted_sizes(group)[0]
        inputs = resized(self._example, group, size)
        before = self._run(inputs)
        usual = _sizes(self.outputs)
        following = [
            axis
            for axis, found in _sizes(before).items()
            if found == size and usual.get(axis) == self._sizes[group[0]]
        ]
        if not following:  # A loss may be summed over its batch.
            return set(group) == {axis for axis in self._sizes if axis[1] == 0}

        def last_sample(outputs: Values) -> list[torch.Tensor]:
            whole = {name for name, _ in _sizes(outputs)} - {name for name, _ in following}
            slices = [outputs[name].select(index, -1) for name, index in following]
            return slices + [outputs[name] for name in sorted(whole)]

        def changes_last_sample(after: Values | None) -> bool:
            if after is None or _sizes(after) != _sizes(before):
                return False
            return difference(last_sample(after), last_sample(before), rounds=True) is not None

        changed = dict(inputs)
        for name, index in group:
            changed[name] = inputs[name].clone()
            rest = changed[name].narrow(index, 0, size - 1)
            # Integers are only reordered, since other ids or lengths may be out of range.
            reordered = rest.flatten().flip(0).view_as(rest)
            rest.copy_(1 - rest if rest.is_floating_point() else reordered)
        # A random model's output changes anyway, which is no evidence against a batch.
        return not changes_last_sample(self._attempt(changed)) or changes_last_sample(
            self._attempt(inputs)
        )


def _by_position(axes: list[Axis]) -> list[list[Axis]]:
    """The most likely groups: axes at the same position in several inputs."""
    groups = ([axis for axis in axes if axis[1] == i] for i in sorted({i for _, i in axes}))
    return [group for group in groups if len(group) > 1]


def _candidate_groups(axes: list[Axis]) -> Iterator[list[Axis]]:
    first = _by_position(axes)
    subsets = (
        list(group) for n in range(2, len(axes)) for group in itertools.combinations(axes, n)
    )
    yield from first
    others = itertools.chain(itertools.islice(subsets, _MAX_GROUPS - len(first) - 1), [axes])
    yield from (group for group in others if len(group) > 1 and group not in first)


def _is_consistent(sizes: Sizes, free: Mapping[Axis, str]) -> bool:
    """Whether all the axes of each named dimension have the same size."""
    return len({(name, sizes[axis]) for axis, name in free.items()}) == len(set(free.values()))


def _sizes(values: Values) -> Sizes:
    return {
        (name, index): size
        for name, value in values.items()
        if isinstance(value, torch.Tensor)
        for index, size in enumerate(value.shape)
    }
