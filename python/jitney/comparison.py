"""What "the same answer" means, and how far a lossy one is from it."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from jitney._nested import leaves

#: An element may differ by this much of its own size plus the mean size of its tensor's elements.
#: Other dtypes must be equal.
TOLERANCES = {
    torch.float64: 1e-9,
    torch.complex128: 1e-9,
    torch.float32: 1e-4,
    torch.complex64: 1e-4,
    torch.float16: 1e-2,
    torch.bfloat16: 5e-2,
}
#: Where a model rounds inside, to integers or to pixels, a difference in the last bit may move a
#: value by a whole step. Then the norm of the difference may be this much of the result's norm.
LOSSY_TOLERANCE = 3e-2
_PIXELS = (torch.uint8, torch.uint16)


def difference(actual: Any, expected: Any) -> str | None:
    """How two results differ, or ``None`` if they are the same."""
    got, wanted = list(leaves(actual)), list(leaves(expected))
    if len(got) != len(wanted):
        return f"it returns {len(got)} values instead of {len(wanted)}"
    return next(filter(None, map(_leaf_difference, got, wanted)), None)


def _leaf_difference(actual: Any, expected: Any) -> str | None:
    if isinstance(expected, int | float) and not isinstance(actual, str):
        actual, expected = (torch.as_tensor(v, dtype=torch.float64) for v in (actual, expected))
    if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
        return None if actual == expected else f"it returns {actual!r} instead of {expected!r}"
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return (
            f"it returns {actual.dtype} {list(actual.shape)} "
            f"instead of {expected.dtype} {list(expected.shape)}"
        )
    actual, expected = (x.detach().cpu().to_dense() for x in (actual, expected))
    tolerance = TOLERANCES.get(expected.dtype)
    if tolerance is None:
        return None if torch.equal(actual, expected) else "it returns other values"
    sizes = expected[expected.isfinite()].abs().double()
    typical = float(sizes.mean()) if sizes.numel() else 0.0
    close = torch.isclose(actual, expected, tolerance, tolerance * typical, equal_nan=True)
    if close.all():
        return None
    return f"its values are off by up to {float((actual - expected)[~close].abs().max()):.3g}"


def lossy_difference(actual: Any, expected: Any) -> str | None:
    """As :func:`difference`, within :data:`LOSSY_TOLERANCE`. Indices must still be equal."""
    got, wanted = list(leaves(actual)), list(leaves(expected))
    if len(got) != len(wanted):
        return difference(actual, expected)
    for a, e in zip(got, wanted, strict=True):
        if problem := _leaf_difference(a, e):
            graded = torch.is_tensor(e) and (e.is_floating_point() or e.dtype in _PIXELS)
            alike = graded and torch.is_tensor(a) and (a.dtype, a.shape) == (e.dtype, e.shape)
            if not alike or _output_error([a.double()], [e.double()]) > LOSSY_TOLERANCE:
                return problem
    return None


def largest_error(actual: Any, expected: Any) -> float:
    """The largest absolute difference between two results of one structure and shape."""
    errors = [
        (torch.as_tensor(a).double() - torch.as_tensor(e).double()).abs().nan_to_num(0, 0).max()
        for a, e in zip(leaves(actual), leaves(expected), strict=True)
        if not isinstance(e, str) and torch.as_tensor(e).numel()
    ]
    return float(max(errors, default=0.0))


def relative_error(actual: Sequence[Any], expected: Sequence[Any]) -> float:
    """The largest error among the outputs, each taken over all the results given.

    For floats it is the norm of the difference over that of the expected values, and otherwise
    the share of values that differ.
    """
    got, wanted = (list(itertools.zip_longest(*map(leaves, side))) for side in (actual, expected))
    if len(got) != len(wanted):
        return math.inf
    return max(map(_output_error, got, wanted), default=0.0)


def _output_error(actual: Sequence[Any], expected: Sequence[Any]) -> float:
    if not all(isinstance(value, torch.Tensor | int | float) for value in (*actual, *expected)):
        return sum(map(bool, map(difference, actual, expected))) / len(expected)
    a, e = (torch.cat([torch.as_tensor(v).flatten() for v in side]) for side in (actual, expected))
    if a.shape != e.shape:
        return math.inf
    differs = (a != e) & ~(a.isnan() & e.isnan())
    if not differs.any():
        return 0.0
    if not e.is_floating_point():
        return float(differs.double().mean())
    ratio = (a[differs].double() - e[differs]).norm() / e[e.isfinite()].double().norm()
    return math.inf if ratio.isnan() else float(ratio)
