"""Learns a signature from one example, by trying its dimensions at other sizes."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from jitney.errors import InputError
from jitney.signature import Signature, ValueSpec

Values = dict[str, Any]
Axis = tuple[str, int]  # An input's name, and one of its dimensions.

#: Runs the model. Raises :class:`InputError` on inputs that it does not take, and
#: :class:`Mismatch` where it takes them and a copy of it answers otherwise.
Run = Callable[[Values], Values]

# Bounds the search for dimensions that can only change together.
_MAX_GROUPS = 64


class Mismatch(Exception):
    """A saved model does not give its original's answer."""


def learn_signature(
    declared: Signature, run: Run, example: Values, free: Mapping[Axis, str] | None = None
) -> Signature:
    """``declared``, completed by what ``run`` does on ``example`` and on resized copies of it.

    Args:
        free: The free dimensions and their names. By default, all those that can change.
    """
    probe = _Probe(run, example)
    if free is None:
        free = _name_groups(probe.find_groups())
    else:
        for name in dict.fromkeys(free.values()):
            probe.can_change([axis for axis in free if free[axis] == name])
    inputs = _specs(declared.inputs, example, free.get)
    outputs = _specs(declared.outputs, probe.outputs, lambda axis: probe.output_name(axis, free))
    return Signature(inputs, outputs)


class _Probe:
    def __init__(self, run: Run, example: Values) -> None:
        self._run = run
        self._example = example
        self._sizes = _sizes(example)
        self.outputs = run(example)
        # The sizes of the inputs and of the outputs, for each run that counts.
        self._runs = [(self._sizes, _sizes(self.outputs))]

    def find_groups(self) -> list[list[Axis]]:
        """Sets of dimensions that can change, each as one."""
        sizes = self._sizes
        groups = [[axis] for axis in sizes if self.can_change([axis])]
        left = [axis for axis in sizes if [axis] not in groups]
        for size in dict.fromkeys(sizes[axis] for axis in left):
            alike = [axis for axis in left if sizes[axis] == size]
            taken: set[Axis] = set()
            for group in itertools.islice(_candidate_groups(alike), _MAX_GROUPS):
                if taken.isdisjoint(group) and self.can_change(group):
                    groups.append(group)
                    taken.update(group)
            # One may be bounded by another without having to equal it, as lengths are by a batch.
            partners = [group for group in groups if sizes[group[0]] == size]
            groups += [
                [axis]
                for axis in alike
                if axis not in taken and any(self.can_change([*g, axis]) for g in partners)
            ]
        return groups

    def can_change(self, group: Sequence[Axis]) -> bool:
        size = self._sizes[group[0]]
        accepted = []
        # Some models take only multiples of a stride, or nothing longer than the example.
        for other in dict.fromkeys([size + 1, 2 * size, size // 2, 1] if size else []):
            if other in (0, size):
                continue
            inputs = resized(self._example, group, other)
            try:
                accepted.append((other, _sizes(inputs), _sizes(self._run(inputs))))
            except InputError:
                continue
            except Mismatch:
                return False
        # Size 1 alone proves nothing, since it broadcasts against any other.
        if all(other == 1 for other, _, _ in accepted):
            return False
        self._runs += [(inputs, outputs) for _, inputs, outputs in accepted]
        return True

    def output_name(self, axis: Axis, free: Mapping[Axis, str]) -> str | None:
        seen = [outputs.get(axis) for _, outputs in self._runs]
        if len(set(seen)) == 1:
            return None
        for source, name in free.items():
            if seen == [inputs[source] for inputs, _ in self._runs]:
                return name
        return f"{axis[0]}_dim{axis[1]}"


def _candidate_groups(axes: list[Axis]) -> Iterator[list[Axis]]:
    """The likely sets first: the same position in several inputs."""
    by_position = [[axis for axis in axes if axis[1] == i] for i in sorted({i for _, i in axes})]
    subsets = (
        list(group) for n in range(2, len(axes)) for group in itertools.combinations(axes, n)
    )
    first = [group for group in by_position if len(group) > 1]
    yield from first
    others = itertools.chain(itertools.islice(subsets, _MAX_GROUPS - len(first) - 1), [axes])
    yield from (group for group in others if len(group) > 1 and group not in first)


def _name_groups(groups: list[list[Axis]]) -> dict[Axis, str]:
    names: dict[Axis, str] = {}
    for group in groups:
        name, index = group[0]
        leading = index == 0 and "batch" not in names.values()
        names.update(dict.fromkeys(group, "batch" if leading else f"{name}_dim{index}"))
    return names


def _sizes(values: Values) -> dict[Axis, int]:
    return {
        (name, index): size
        for name, value in values.items()
        if isinstance(value, torch.Tensor)
        for index, size in enumerate(value.shape)
    }


def resized(example: Values, group: Sequence[Axis], size: int) -> Values:
    """Repeats or drops slices, so that values such as token ids stay valid."""
    inputs = dict(example)
    for name, index in group:
        tensor = inputs[name]
        repeats = -(-size // tensor.shape[index])
        inputs[name] = torch.cat([tensor] * repeats, index).narrow(index, 0, size).contiguous()
        # Offsets and lengths are often in order, and must stay so.
        if tensor.dim() == 1 and tensor.dtype in (torch.int32, torch.int64):
            for falling in (True, False):
                if torch.equal(tensor, tensor.sort(descending=falling)[0]):
                    inputs[name] = inputs[name].sort(descending=falling)[0]
    return inputs


def _specs(
    declared: Sequence[ValueSpec], values: Values, free_name: Callable[[Axis], str | None]
) -> tuple[ValueSpec, ...]:
    def complete(spec: ValueSpec) -> ValueSpec:
        value = values.get(spec.name)
        if not isinstance(value, torch.Tensor) or spec.type != "Tensor":
            return spec
        shape = tuple(free_name((spec.name, i)) or size for i, size in enumerate(value.shape))
        return replace(spec, dtype=str(value.dtype).removeprefix("torch."), shape=shape)

    known = {spec.name for spec in declared}
    specs = []
    for spec in declared:
        # The members of a list or dict take its place. A sole one's go without its name.
        members = [
            name
            for name in values
            if name not in known and (len(declared) == 1 or name.startswith(spec.name + "."))
        ]
        specs += [complete(_member(name, values[name], spec)) for name in members]
        if not members:
            specs.append(complete(spec))
    return tuple(specs)


def _member(name: str, value: Any, container: ValueSpec) -> ValueSpec:
    spec = ValueSpec(name, optional=container.optional)
    if isinstance(value, torch.Tensor):
        return spec
    many = isinstance(value, list)
    kind = type(value[0] if many and value else value).__name__
    return replace(
        spec,
        type=f"List[{kind}]" if many else kind,
        dtype={"int": "int64", "float": "float64", "bool": "bool"}.get(kind),
        shape=(f"{name}_length",) if many else (),
    )
