"""Operators on TorchScript's numbers and lists of numbers that have no counterpart for tensors."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from jitney.export.graph.builder import Builder
from jitney.export.graph.value import Int, Number, Value
from jitney.export.lowerings.registry import lowers

Numbers = list[Number] | Value


@lowers(
    "Int Float Bool item ScalarImplicit IntImplicit FloatImplicit _local_scalar_dense is_nonzero"
)
def _number(g: Builder, x: Value) -> Value:
    return g.cast(g.reshape(x, []), g.dtype)


@lowers("len.Tensor")
def _length(g: Builder, x: Value) -> Int:
    return g.size(x, 0)


@lowers("sym_size.int")
def _size(g: Builder, x: Value, axis: int) -> Int:
    return g.size(x, axis)


@lowers("numel sym_numel")
def _numel(g: Builder, x: Value) -> Int:
    return g.known(math.prod(g.sizes(x)))


@lowers("_shape_as_tensor")
def _shape(g: Builder, x: Value) -> Value:
    return g.op("Shape", x)


def _unary(op: str) -> Callable[..., Value]:
    def lower(g: Builder, x: Value) -> Value:
        exact = op in ("Floor", "Ceil", "Round") and not x.dtype.is_floating_point
        return x if exact else g.op(op, x if op in ("Neg", "Abs") else g.cast(x, torch.float64))

    return lower


for _op in ("Neg", "Sqrt", "Log", "Exp", "Floor", "Ceil", "Round", "Sin", "Cos", "Tanh"):
    lowers(" ".join(f"{_op.lower()}.{kind}" for kind in ("int", "float", "Scalar")))(_unary(_op))
lowers("prim::abs")(_unary("Abs"))


@lowers("log.int_int log.float_float log.int_float log.float_int")
def _log(g: Builder, x: Number, base: Number) -> Value:
    above, below = (g.op("Log", g.cast(value, torch.float64)) for value in (x, base))
    return above / below


@lowers("isnan.float")
def _is_nan(g: Builder, x: Value) -> Value:
    return ~g.equal(x, x)


@lowers("isinf.float")
def _is_infinite(g: Builder, x: Value) -> Value:
    return g.equal(g.op("Abs", x), math.inf)


@lowers("__range_length")
def _range_length(g: Builder, start: Int, end: Int, step: Int) -> Value:
    span = g.cast(end, torch.int64) - start
    if g.dim(step) == 1 and g.dim(span) is not None:
        return span
    return g.op("Max", span if g.dim(step) == 1 else -(-span // step), 0)


@lowers("__derive_index")
def _derive_index(g: Builder, index: Int, start: Int, step: Int) -> Int:
    return start + index * step


@lowers("divmod")
def _divmod(g: Builder, a: Number, b: Number) -> tuple[Value, Value]:
    x, y = g.cast(a, g.dtype), g.cast(b, g.dtype)
    return x // y, x % y


@lowers("eq.int_list eq.float_list eq.bool_list")
def _equal_lists(g: Builder, a: list[Number], b: list[Number]) -> Number:
    return len(a) == len(b) and functools.reduce(operator.and_, map(g.equal, a, b), True)


@lowers("ne.int_list ne.float_list ne.bool_list")
def _unequal_lists(g: Builder, a: list[Number], b: list[Number]) -> Value:
    return g.negate(_equal_lists(g, a, b))


@lowers("__contains__.int_list __contains__.float_list")
def _contains(g: Builder, items: list[Number], item: Number) -> Number:
    return functools.reduce(operator.or_, (g.equal(each, item) for each in items), False)


@lowers("is_same_size")
def _same_size(g: Builder, a: Value, b: Value) -> Number:
    return _equal_lists(g, list(g.sizes(a)), list(g.sizes(b)))


def _over_list(op: str) -> Callable[..., Value]:
    def lower(g: Builder, items: Numbers) -> Value:
        dtype = torch.int64 if g.dtype == torch.bool else g.dtype
        column = g.cast(items, dtype) if isinstance(items, Value) else g.vector(items, dtype)
        return g.op(op, column, keepdims=0)

    return lower


@lowers("sum.int", sequences=True)
def _sum_of_integers(g: Builder, items: Numbers) -> Value:
    total = _over_list("ReduceSum")(g, items)
    reason = f"{g.location()} overflows, since torch adds up a list in 32 bits"
    g.require((total >= -(2**31)) & (total < 2**31), reason, original_fails=False, final=True)
    return total


lowers("sum.float sum.bool", sequences=True)(_over_list("ReduceSum"))
lowers("prim::max.self_int prim::max.self_float", sequences=True)(_over_list("ReduceMax"))
lowers("prim::min.self_int prim::min.self_float", sequences=True)(_over_list("ReduceMin"))


@lowers("any.bool")
def _any(g: Builder, items: list[Number]) -> Any:
    return functools.reduce(operator.or_, items, False)


@lowers("all.bool")
def _all(g: Builder, items: list[Number]) -> Any:
    return functools.reduce(operator.and_, items, True)
