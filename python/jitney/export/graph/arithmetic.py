"""Symbolic arithmetic: tracks which sizes are provably equal, and folds comparisons between
them."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from jitney.export.graph import sizes
from jitney.export.graph.dtypes import dtype_of
from jitney.export.graph.emitter import Emitter
from jitney.export.graph.sizes import Dim, Size
from jitney.export.graph.value import Int, SampleRun, Value
from jitney.export.signals import Unsupported

_COMPARISONS = {"Less": operator.lt, "LessOrEqual": operator.le, "Equal": operator.eq}
_ON_NUMBERS: dict[str, Callable[..., Any]] = _COMPARISONS | {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "And": operator.and_,
    "Or": operator.or_,
}


class Arithmetic(Emitter):
    def __init__(self, opset: int, prefix: str) -> None:
        super().__init__(opset, prefix)
        #: The sample runs that reach the code being converted.
        self.sample_runs: list[SampleRun] = []
        #: Set during a dry run, in which every value is replaced by its sample from this run, and
        #: no node is added.
        self.dry_run: SampleRun | None = None
        #: The constants that the model compares values with. The check tries inputs and sizes near
        #: them.
        self.thresholds: set[int | float] = set()
        self._negations: dict[str, Value] = {}

    def known(self, value: Any) -> Any:
        """Returns a scalar value as a Python number if the number is proven, and anything else
        unchanged."""
        if not isinstance(value, Value) or value.shape != () or value.sequence:
            return value
        if value.constant is not None:
            return value.constant.item()
        if self.dry_run is not None:
            return _number(value.sample(self.dry_run))
        return self.scope.facts.get(value.name, value)

    def dim(self, value: Any) -> Dim:
        """Returns an integer as a symbolic size, or None unless it is proven not to be negative."""
        value = self.known(value)
        if isinstance(value, Value):
            value = value.entries[0] if value.shape == () and value.entries else None
        return value if isinstance(value, Size) or (type(value) is int and value >= 0) else None

    def size(self, tensor: Value, axis: int) -> Int:
        axis %= tensor.rank
        dim = tensor.dims[axis]
        if isinstance(dim, int):
            return dim
        if dim not in self.scope.cache:
            self.scope.cache[dim] = self.op("Gather", self.op("Shape", _measurable(tensor)), axis)
        size = self._sampled(self.scope.cache[dim], lambda sample: sample.shape[axis], tensor)
        result: Int = self.known(size)
        return result

    def sizes(self, tensor: Value) -> list[Int]:
        return [self.size(tensor, axis) for axis in range(tensor.rank)]

    def equal(self, a: Any, b: Any) -> Value:
        return self.binary("Equal", a, b)

    def negate(self, condition: Any) -> Value:
        if not isinstance(known := self.known(condition), Value):
            return self.constant(not known)
        result = self._negations.get(known.name)
        if result is None:
            result = self.op("Not", known)
            self._negations[result.name] = replace(known, samples=None)
        return self._sampled(result, operator.not_, known) if known.shape == () else result

    def assume(self, condition: Value, holds: bool) -> None:
        """Records that a condition is true, or false, in the current scope."""
        self.scope.facts[condition.name] = holds
        if condition.name in self._negations:
            self.scope.facts[self._negations[condition.name].name] = not holds

    def binary(self, op: str, a: Any, b: Any) -> Value:
        dtype = next((x.dtype for x in (a, b) if isinstance(x, Value)), None) or dtype_of(a)
        x, y = self.known(a), self.known(b)
        exact = dtype in (torch.int64, torch.bool) and op in _ON_NUMBERS
        if exact and not isinstance(x, Value) and not isinstance(y, Value):
            return self.constant(_ON_NUMBERS[op](x, y))
        if op in _COMPARISONS:
            self.thresholds.update(v for v in (x, y) if type(v) in (int, float))
        if (simple := self._simplify(op, x, y, dtype)) is not None:
            return self.cast(simple, torch.bool if op in _COMPARISONS else dtype)

        dims = self.dim(x), self.dim(y)
        size = sizes.product(dims) if op == "Mul" else None
        if size is None or size not in self.scope.cache:
            result = self.op(op, self.cast(a, dtype), self.cast(b, dtype))
            if op in ("Add", "Mul") and None not in dims:
                result = self._as_size(result, size)
        else:
            result = self.scope.cache[size]
        if op in _ON_NUMBERS and result.shape == ():
            return self._sampled(result, lambda p, q: _ON_NUMBERS[op](_number(p), _number(q)), x, y)
        return result

    def remainder(self, a: Any, b: Any) -> Value:
        """Python's ``a % b``, which has the sign of ``b``."""
        if isinstance(self.dim(b), int) and sizes.quotient(self.dim(a), self.dim(b)) is not None:
            return self.constant(0)
        if not (a if isinstance(a, Value) else b).dtype.is_floating_point:
            rest = self.op("Mod", a, b)
            if rest.shape != ():
                return rest
            return self._sampled(rest, lambda p, q: _number(p) % (_number(q) or 1), a, b)
        rest = self.op("Mod", a, b, fmod=1)
        return self.op("Where", self._signs_differ(rest, b), rest + b, rest)

    def floor_divide(self, a: Any, b: Any) -> Value:
        dims = self.dim(a), self.dim(b)
        if None not in dims:
            if isinstance(exact := sizes.quotient(*dims), int):
                return self.constant(exact)
            result = self._as_size(self.op("Div", a, b), exact)
            return self._sampled(result, lambda p, q: _number(p) // (_number(q) or 1), a, b)
        if not (a if isinstance(a, Value) else b).dtype.is_floating_point:
            return self.op("Div", a - self.remainder(a, b), b)
        # This follows torch. Flooring the rounded quotient would make 1 // 0.1 equal 10.
        rest = self.op("Mod", a, b, fmod=1)
        whole = self.op("Round", (a - rest) / b) - self.cast(
            self._signs_differ(rest, b), rest.dtype
        )
        return self.op("Where", self.equal(self.cast(b, rest.dtype), 0), a / b, whole)

    def _signs_differ(self, rest: Value, divisor: Any) -> Value:
        return rest * self.op("Sign", self.cast(divisor, rest.dtype)) < 0

    def _as_size(self, value: Value, size: Dim) -> Value:
        if value.constant is None:
            size = size or self.scope.cache.setdefault(("size", value.name), sizes.fresh())
            value.entries = (size,)
            return replace(self.scope.cache.setdefault(size, value))
        return value

    def _simplify(self, op: str, x: Any, y: Any, dtype: torch.dtype) -> Any:
        """Returns the result of ``op`` if it can be found without a node, and otherwise None."""
        for this, other in ((x, y), (y, x)):
            if isinstance(other, Value) or not isinstance(this, Value):
                continue
            neutral = {"Add": 0, "Mul": 1, "And": True, "Or": False}.get(op)
            if other == neutral or (this is x and other == {"Sub": 0, "Div": 1}.get(op)):
                return this
            if op in ("And", "Or") and this.shape == ():
                return other
        if op not in _COMPARISONS or dtype != torch.int64:
            return None
        dims = self.dim(x), self.dim(y)
        if dims[0] is not None and dims[0] == dims[1]:
            return op != "Less"
        # A size is never negative.
        if dims[0] is not None and not isinstance(y, Value) and y < (op == "Less"):
            return False
        if dims[1] is not None and not isinstance(x, Value) and x < (op == "LessOrEqual"):
            return op != "Equal"
        return None

    def _sampled(self, result: Value, compute: Callable[..., Any], *operands: Any) -> Value:
        """Returns ``result`` with samples from ``compute``, if all the operands have samples."""
        try:
            rows = {
                run_id: [x.sample(run_id) if isinstance(x, Value) else x for x in operands]
                for run_id in self.sample_runs
            }
        except Unsupported:
            return result
        return result.with_samples({run_id: compute(*row) for run_id, row in rows.items()})


def _number(sample: Any) -> Any:
    return sample.item() if isinstance(sample, torch.Tensor) else sample


def _measurable(tensor: Value) -> Value:
    return replace(tensor, dtype=tensor.dtype.to_real()) if tensor.dtype.is_complex else tensor
