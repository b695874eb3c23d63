"""Arithmetic, comparisons and logic, for tensors and numbers alike, with torch's type promotion."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from jitney.export.graph.builder import Builder
from jitney.export.graph.dtypes import dtype_of
from jitney.export.graph.value import Number, Value
from jitney.export.lowerings.registry import lowers
from jitney.export.signals import Declined, Unsupported


def _promoted(g: Builder, a: Number, b: Number) -> tuple[Value, Value]:
    """Converts both operands to the dtype in which torch compares them."""
    x, y = (v.sample(g.sample_runs[0]) if isinstance(v, Value) else v for v in (a, b))
    if torch.is_tensor(x) or torch.is_tensor(y):
        dtype = torch.result_type(x, y)
    else:
        dtype = torch.promote_types(dtype_of(x), dtype_of(y))
    return g.cast(a, dtype), g.cast(b, dtype)


def _both(g: Builder, a: Number, b: Number) -> tuple[Value, Value]:
    return g.cast(a, g.dtype), g.cast(b, g.dtype)


@lowers("add")
def _add(g: Builder, a: Number, b: Number, alpha: Number = 1) -> Value:
    x, y = _both(g, a, b)
    return x | y if g.dtype == torch.bool else x + y * g.cast(alpha, g.dtype)


@lowers("sub subtract")
def _sub(g: Builder, a: Number, b: Number, alpha: Number = 1) -> Value:
    x, y = _both(g, a, b)
    return x - y * g.cast(alpha, g.dtype)


@lowers("rsub")
def _rsub(g: Builder, a: Number, b: Number, alpha: Number = 1) -> Value:
    return _sub(g, b, a, alpha)


@lowers("mul multiply")
def _mul(g: Builder, a: Number, b: Number) -> Value:
    x, y = _both(g, a, b)
    return x & y if g.dtype == torch.bool else x * y


def _nonzero_divisor(g: Builder, divisor: Value) -> None:
    """Refuses an integer division by zero, on which torch raises and older ONNX Runtimes crash."""
    if not divisor.dtype.is_floating_point and divisor.constant is None:
        g.forbid(g.equal(divisor, 0), f"{g.location()} divides by zero")


@lowers("div divide true_divide")
def _div(g: Builder, a: Number, b: Number, rounding_mode: str | None = None) -> Value:
    x, y = _both(g, a, b)
    _nonzero_divisor(g, y)
    if rounding_mode == "floor" or (rounding_mode and None not in (g.dim(x), g.dim(y))):
        return x // y
    return _trunc(g, x / y) if rounding_mode else x / y


@lowers("floor_divide floordiv")
def _floor_divide(g: Builder, a: Number, b: Number) -> Value:
    return _div(g, a, b, "floor")


@lowers("remainder")
def _remainder(g: Builder, a: Number, b: Number) -> Value:
    x, y = _both(g, a, b)
    _nonzero_divisor(g, y)
    return x % y


@lowers("trunc fix")
def _trunc(g: Builder, x: Value) -> Value:
    if not x.dtype.is_floating_point:
        return x
    return g.op("Where", x < 0, g.op("Ceil", x), g.op("Floor", x))


@lowers("pow")
def _pow(g: Builder, base: Number, exponent: Number) -> Value:
    return g.op("Pow", *_both(g, base, exponent))


@lowers("sign sgn")
def _sign(g: Builder, x: Value) -> Value:
    """torch's sign of NaN is 0."""
    if x.dtype == torch.bool:
        return x
    return g.cast(x > 0, x.dtype) - g.cast(x < 0, x.dtype)


@lowers("square")
def _square(g: Builder, x: Value) -> Value:
    return _mul(g, x, x)


def _comparison(compare: Callable[[Builder, Value, Value], Value]) -> Callable[..., Value]:
    def lower(g: Builder, a: Number, b: Number) -> Value:
        if any(isinstance(x, list) or (isinstance(x, Value) and x.sequence) for x in (a, b)):
            raise Unsupported("it compares lists of tensors")
        return compare(g, *_promoted(g, a, b))

    return lower


for _names, _compare in {
    "eq": Builder.equal,
    "ne not_equal": lambda g, a, b: ~g.equal(a, b),
    "lt less": lambda g, a, b: a < b,
    "le less_equal": lambda g, a, b: a <= b,
    "gt greater": lambda g, a, b: a > b,
    "ge greater_equal": lambda g, a, b: a >= b,
}.items():
    lowers(_names)(_comparison(_compare))


def _logic(op: str, bitwise: bool) -> Callable[..., Value]:
    def lower(g: Builder, a: Number, b: Number) -> Value:
        if bitwise and g.dtype != torch.bool:
            return g.op(f"Bitwise{op}", *_both(g, a, b))
        return g.binary(op, g.cast(a, torch.bool), g.cast(b, torch.bool))

    return lower


for _op in ("And", "Or", "Xor"):
    lowers(f"bitwise_{_op.lower()} __{_op.lower()}__")(_logic(_op, True))
    lowers(f"logical_{_op.lower()}")(_logic(_op, False))


@lowers("logical_not __not__")
def _not(g: Builder, x: Value) -> Value:
    return ~g.cast(x, torch.bool)


@lowers("bitwise_not")
def _bitwise_not(g: Builder, x: Value) -> Value:
    return ~x if x.dtype == torch.bool else g.cast(-1 - g.cast(x, torch.int64), x.dtype)


def _extreme(op: str) -> Callable[..., Value]:
    return lambda g, a, b: g.op(op, *_both(g, a, b))


lowers("maximum max.other clamp_min prim::max")(_extreme("Max"))
lowers("minimum min.other clamp_max prim::min")(_extreme("Min"))


@lowers("clamp clip hardtanh")
def _clamp(g: Builder, x: Value, low: Number | None, high: Number | None) -> Value:
    x = g.cast(x, g.dtype)
    bounds = [None if bound is None else g.cast(bound, g.dtype) for bound in (low, high)]
    if x.dtype.is_floating_point and all(b is not None and b.shape == () for b in bounds):
        return g.op("Clip", x, *bounds)
    for op, bound in zip(("Max", "Min"), bounds, strict=True):
        x = x if bound is None else g.op(op, x, bound)
    return x


@lowers("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def _where(g: Builder, condition: Value, a: Number, b: Number) -> Value:
    return g.choose(g.cast(condition, torch.bool), *_both(g, a, b))


@lowers("masked_fill")
def _masked_fill(g: Builder, x: Value, mask: Value, value: Number) -> Value:
    return _where(g, mask, value, x)


@lowers("threshold")
def _threshold(g: Builder, x: Value, threshold: Number, value: Number) -> Value:
    return _where(g, operator.le(*_promoted(g, x, threshold)), value, x)


@lowers("log1p")
def _log1p(g: Builder, x: Value) -> Value:
    """Stays accurate for small values: the quotient cancels the rounding error of ``x + 1``."""
    x = g.cast(x, g.dtype)
    total = x + 1
    plain = g.op("Log", total)
    corrected = g.op("Where", x < 1, plain * (x / (total - 1)), plain)
    return g.op("Where", g.equal(total, 1), x, corrected)


@lowers("expm1 special_expm1")
def _expm1(g: Builder, x: Value) -> Value:
    x = g.cast(x, g.dtype)
    half = g.op("Sinh", x / 2) * g.op("Exp", x / 2) * 2
    return g.op("Where", g.op("Abs", x) < 0.5, half, g.op("Exp", x) - 1)


# A Chebyshev fit with a relative error below 1.2e-7 everywhere, from the highest power down.
_ERFC_FIT = (
    *(0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807),
    *(-0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223),
)


@lowers("erfc special_erfc")
def _erfc(g: Builder, x: Value) -> Value:
    """Uses a fit, since ``1 - erf(x)`` loses all its precision for large ``x``."""
    if g.dtype == torch.float64:
        raise Declined
    wide = g.cast(x, torch.float64)
    t = 1 / (g.op("Abs", wide) * 0.5 + 1)
    fit = g.cast(0, torch.float64)
    for term in _ERFC_FIT:
        fit = fit * t + term
    tail = t * g.op("Exp", fit - wide * wide)
    return g.op("Where", wide < 0, 2 - tail, tail)


@lowers("elu")
def _elu(g: Builder, x: Value, alpha: Number, scale: Number, input_scale: Number) -> Value:
    """ONNX Runtime's Elu computes ``exp(x) - 1``, which loses all its precision near zero."""
    negative = g.op("Min", x, 0) * g.cast(input_scale, x.dtype)
    expm1 = g.op("Tanh", negative * 0.5) * (g.op("Exp", negative) + 1)
    return (g.op("Relu", x) + expm1 * g.cast(alpha, x.dtype)) * g.cast(scale, x.dtype)


@lowers("selu")
def _selu(g: Builder, x: Value) -> Value:
    return _elu(g, x, 1.6732632423543772, 1.0507009873554805, 1)


@lowers("celu")
def _celu(g: Builder, x: Value, alpha: float) -> Value:
    return _elu(g, x, alpha, 1, 1 / alpha)


@lowers("softplus")
def _softplus(g: Builder, x: Value, beta: Number, threshold: Number) -> Value:
    scaled = x * g.cast(beta, x.dtype)
    smooth = _log1p(g, g.op("Exp", scaled)) / g.cast(beta, x.dtype)
    return g.op("Where", scaled > g.cast(threshold, x.dtype), x, smooth)


@lowers("log_sigmoid")
def _log_sigmoid(g: Builder, x: Value) -> Value:
    return g.op("Min", x, 0) - _log1p(g, g.op("Exp", -g.op("Abs", x)))


@lowers(
    "to type_as _to_copy clone contiguous detach alias lift_fresh lift_fresh_copy resolve_conj "
    "resolve_neg conj positive dropout feature_dropout alpha_dropout feature_alpha_dropout "
    "prim::NumToTensor as_tensor.default _autocast_to_full_precision prims::convert_element_type"
)
def _convert(g: Builder, x: Value, *_: Any, copy: bool = False) -> Value:
    return g.cast(x, g.dtype)
