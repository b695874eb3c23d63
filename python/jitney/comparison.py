"""What "the same answer" means."""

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
    actual, expected = actual.cpu().to_dense(), expected.cpu().to_dense()
    tolerance = TOLERANCES.get(expected.dtype)
    if tolerance is None:
        return None if torch.equal(actual, expected) else "it returns other values"
    sizes = expected[expected.isfinite()].abs().double()
    typical = float(sizes.mean()) if sizes.numel() else 0.0
    close = torch.isclose(actual, expected, tolerance, tolerance * typical, equal_nan=True)
    if close.all():
        return None
    return f"its values are off by up to {float((actual - expected)[~close].abs().max()):.3g}"
