"""Recomputes a view after its parent has changed, and writes a changed view back to its parent."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from jitney.export.graph.value import SampleRun, Value
from jitney.export.lowerings import complex_numbers
from jitney.export.script.context import Context
from jitney.export.script.operators import OperatorInfo
from jitney.export.signals import Unsupported

# Views in which the elements keep their order.
_RESHAPES = {
    *("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "ravel", "squeeze"),
    *("unsqueeze", "detach", "alias", "_unsafe_view", "contiguous", "to", "type_as", "lift_fresh"),
}
_SLICES = {"slice", "narrow", "select"}
_THEIR_OWN_INVERSE = {"t", "transpose", "swapaxes", "swapdims", "numpy_T", "mT"}


def private_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Copies a tensor with its strides, so that the same operators return views of the copy."""
    if tensor.is_quantized or any(
        stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


class OperatorView:
    """A view that an operator returned. Argument ``index`` is the parent, and ``where`` is the
    view's position in the operator's result."""

    def __init__(
        self,
        vm: Context,
        compute: Callable[..., Any],
        info: OperatorInfo,
        arguments: list[Any],
        index: int,
        where: tuple[int, ...],
    ) -> None:
        self._vm, self._info, self._index, self._where = vm, info, index, where
        self._compute = compute  # Calls.compute
        self._others: list[Any] = [
            None if i == index else argument for i, argument in enumerate(arguments)
        ]

    def _arguments(self, parent: Any) -> list[Any]:
        """The operator's arguments for this parent. In a dry run they become constants, even those
        that were saved before it began."""
        g = self._vm.g

        def current(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(current, value))
            if isinstance(value, Value) and g.dry_run is not None:
                sample = value.sample(g.dry_run)
                return g.constant(sample) if torch.is_tensor(sample) else sample
            return value

        return [parent if i == self._index else current(x) for i, x in enumerate(self._others)]

    def _pick(self, result: Any) -> Any:
        return functools.reduce(operator.getitem, self._where, result)

    def extract(self, parent: Value) -> Value:
        value: Value = self._pick(self._compute(self._info, self._arguments(parent)))
        return value

    def insert(self, parent: Value, part: Value) -> Value:
        def run(*samples: Any) -> torch.Tensor:
            *arguments, new = samples
            arguments[self._index] = copy = private_copy(arguments[self._index])
            self._pick(self._info.run(*arguments)).copy_(new)
            return copy

        def lower(_: dict[SampleRun, Any]) -> Value:
            g = self._vm.g
            if not complex_numbers.involved(parent, part):
                return g.with_shape_of(self._scatter(parent, part), parent)
            if parent.dtype != part.dtype or self._info.name.removeprefix("aten::") not in _SLICES:
                raise Unsupported("it writes through this view of a complex tensor")
            halves = map(self._scatter, *(complex_numbers.parts(g, x) for x in (parent, part)))
            return g.with_shape_of(complex_numbers.joined(g, *halves), parent)

        arguments = [*self._arguments(parent), part]
        value: Value = self._compute(self._info, arguments, run, lower)
        return value

    def _scatter(self, parent: Value, part: Value) -> Value:
        vm, g, name = self._vm, self._vm.g, self._info.name.removeprefix("aten::")
        if name in _RESHAPES:
            return g.reshape(part, g.sizes(parent))
        if name in _THEIR_OWN_INVERSE:
            return self.extract(part)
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

        # For any other view, apply the view to the elements' flat indices to find where each one
        # goes.
        def number(sample: torch.Tensor) -> torch.Tensor:
            order = torch.arange(sample.numel()).view(sample.shape)
            return torch.empty_like(sample, dtype=torch.int64).copy_(order)

        flat = g.reshape(parent, [-1])
        positions = g.reshape(g.arange(g.size(flat, 0)), g.sizes(parent))
        places = self.extract(positions.with_samples(vm.sample(number, [parent])))
        written = g.op("ScatterElements", flat, g.reshape(places, [-1]), g.reshape(part, [-1]))
        return g.reshape(written, g.sizes(parent))
