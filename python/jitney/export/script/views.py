"""Reads a view again after its parent has changed, and carries a write to it back."""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING, Any

import torch

from jitney.export.graph.value import Value, World
from jitney.export.lowerings import complex_numbers
from jitney.export.script.operators import Operator
from jitney.export.signals import Unsupported

if TYPE_CHECKING:
    from jitney.export.script.interpreter import Interpreter

# The elements keep their order.
_RESHAPES = {
    *("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "ravel", "squeeze"),
    *("unsqueeze", "detach", "alias", "_unsafe_view", "contiguous", "to", "type_as", "lift_fresh"),
}
_SLICES = {"slice", "narrow", "select"}
_THEIR_OWN_INVERSE = {"t", "transpose", "swapaxes", "swapdims", "numpy_T", "mT"}


def private_copy(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, so that the same operators give views of it."""
    if tensor.is_quantized or any(
        stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


class ViewWindow:
    """The result at ``where`` of an operator whose argument ``index`` is the parent."""

    def __init__(
        self,
        vm: Interpreter,
        about: Operator,
        arguments: list[Any],
        index: int,
        where: tuple[int, ...],
    ) -> None:
        self._vm, self._about, self._index, self._where = vm, about, index, where
        self._others: list[Any] = [
            None if i == index else argument for i, argument in enumerate(arguments)
        ]

    def _arguments(self, parent: Any) -> list[Any]:
        """A rehearsal needs constants, also for what was kept from before it."""
        g = self._vm.g

        def current(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(current, value))
            if isinstance(value, Value) and g.rehearsal is not None:
                sample = value.sample(g.rehearsal)
                return g.constant(sample) if torch.is_tensor(sample) else sample
            return value

        return [parent if i == self._index else current(x) for i, x in enumerate(self._others)]

    def _pick(self, result: Any) -> Any:
        return functools.reduce(operator.getitem, self._where, result)

    def look(self, parent: Value) -> Value:
        value: Value = self._pick(self._vm.calls.compute(self._about, self._arguments(parent)))
        return value

    def put(self, parent: Value, part: Value) -> Value:
        def run(*samples: Any) -> torch.Tensor:
            *arguments, new = samples
            arguments[self._index] = copy = private_copy(arguments[self._index])
            self._pick(self._about.run(*arguments)).copy_(new)
            return copy

        def lower(_: dict[World, Any]) -> Value:
            g = self._vm.g
            if not complex_numbers.involved(parent, part):
                return g.like(self._scatter(parent, part), parent)
            if parent.dtype != part.dtype or self._about.name.removeprefix("aten::") not in _SLICES:
                raise Unsupported("it writes through this view of a complex tensor")
            halves = map(self._scatter, *(complex_numbers.parts(g, x) for x in (parent, part)))
            return g.like(complex_numbers.joined(g, *halves), parent)

        arguments = [*self._arguments(parent), part]
        value: Value = self._vm.calls.compute(self._about, arguments, run, lower)
        return value

    def _scatter(self, parent: Value, part: Value) -> Value:
        vm, g, name = self._vm, self._vm.g, self._about.name.removeprefix("aten::")
        if name in _RESHAPES:
            return g.reshape(part, g.sizes(parent))
        if name in _THEIR_OWN_INVERSE:
            return self.look(part)
        if name == "permute":
            order = [axis % parent.rank for axis in g.static(self._others[1])]
            return g.permute(part, [order.index(axis) for axis in range(parent.rank)])
        if name in _SLICES:
            _, axis, start, *rest = self._others
            axis = g.static(axis)
            if part.shape == parent.shape and g.dim(rest[-1]) == 1 and name == "slice":
                return part
            rows = g.arange(g.size(parent, axis))
            if name == "select":
                rows, part = g.op("Gather", rows, [start]), g.unsqueeze(part, axis)
            elif name == "narrow":
                rows = g.slice(g.slice(rows, 0, start, 2**63 - 1), 0, 0, rest[0])
            else:
                end = 2**63 - 1 if rest[0] is None else rest[0]
                rows = g.slice(rows, 0, 0 if start is None else start, end, rest[1])
            moved = (g.move(x, axis, 0) for x in (parent, part))
            return g.move(
                g.op("ScatterND", next(moved), g.unsqueeze(rows, 1), next(moved)), 0, axis
            )

        # Any other view: the same view of the elements' positions says where each one goes.
        def number(sample: torch.Tensor) -> torch.Tensor:
            order = torch.arange(sample.numel()).view(sample.shape)
            return torch.empty_like(sample, dtype=torch.int64).copy_(order)

        flat = g.reshape(parent, [-1])
        positions = g.reshape(g.arange(g.size(flat, 0)), g.sizes(parent))
        places = self.look(positions.with_samples(vm.calls.sample(number, [parent])))
        written = g.op("ScatterElements", flat, g.reshape(places, [-1]), g.reshape(part, [-1]))
        return g.reshape(written, g.sizes(parent))
