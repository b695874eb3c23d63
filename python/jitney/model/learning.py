"""Infers a model's dtypes, shapes and free dimensions from one example."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from jitney._native import native
from jitney.model.signature import Signature, ValueSpec
from jitney.verify.dimensions import DimensionSearch, Run
from jitney.verify.probes import Axis, Values


def learn_signature(
    declared: Signature, run: Run, example: Values, free: Mapping[Axis, str] | None = None
) -> Signature:
    """Completes ``declared`` by running the model on ``example`` and on resized copies of it.

    Args:
        free: The free dimensions and their names. By default, all those that can change.
    """
    search = DimensionSearch(run, example)
    if free is None:
        free = search.find_free()
    else:
        for name in dict.fromkeys(free.values()):
            search.can_change([axis for axis in free if free[axis] == name])
    inputs = _specs(declared.inputs, example, free.get)
    outputs = _specs(declared.outputs, search.outputs, lambda axis: search.output_name(axis, free))
    return Signature(inputs, outputs)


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
        # A list or dict is replaced by its members. If it is the only value, their flat names have
        # no prefix.
        members = [
            name
            for name in values
            if name not in known and (len(declared) == 1 or native.is_member(name, spec.name))
        ]
        for name in members:
            member = ValueSpec(**native.flat_spec(name, values[name]))
            specs.append(complete(replace(member, optional=spec.optional)))
        if not members:
            specs.append(complete(spec))
    return tuple(specs)
