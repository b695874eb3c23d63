"""The reference that tests and benchmarks compare answers with, and the rule for comparing them.

Nothing here uses jitney, so a fault in jitney's own verifier cannot hide a wrong answer.
"""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten_with_path

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2}
LOSSY_TOLERANCE = 3e-2


class Original:
    """A TorchScript file as torch runs it, with its optimiser off. Calls advance its state."""

    def __init__(self, path: Path) -> None:
        self.module = torch.jit.load(str(path)).eval()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The model may write to its inputs, and may return its state.
        args, kwargs = copy.deepcopy((args, kwargs))
        with torch.no_grad(), torch.jit.optimized_execution(False):
            return copy.deepcopy(self.module(*args, **kwargs))


def absolute_error(actual: Tensor, expected: Tensor) -> Tensor:
    """Zero where both hold the same infinity or a NaN, and infinite where only one does."""
    wide = torch.complex128 if expected.is_complex() else torch.float64
    actual, expected = actual.to(wide), expected.to(wide)
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    return torch.where(same, 0.0, (actual - expected).abs().nan_to_num(torch.inf, torch.inf))


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The norm of the error over the norm of the finite expected values."""
    error = absolute_error(actual, expected).norm()
    return float(error / expected.double().nan_to_num(0, 0, 0).norm()) if error else 0.0


def mismatches(actual: Tensor, expected: Tensor, tolerance: float | None = None) -> Tensor:
    """A mask of the elements that differ by too much. The tensors have one dtype and shape.

    A float may differ by the tolerance times the sum of its own magnitude and its tensor's mean
    magnitude, because a sum that cancels keeps the rounding errors of its terms.

    Args:
        tolerance: By default it depends on the dtype. Integers and bfloat16 must then be equal.
    """
    tolerance = tolerance or _TOLERANCES.get(expected.dtype)
    if tolerance is None:
        return (actual != expected) & ~(actual.isnan() & expected.isnan())
    sizes = expected.double().abs().nan_to_num(0, 0)
    mean = sizes.sum() / expected.isfinite().sum().clamp(min=1)
    return absolute_error(actual, expected) > tolerance * (sizes + mean)


def describe(actual: Tensor, expected: Tensor, wrong: Tensor) -> str:
    """Counts the mismatches in the mask ``wrong``, and quotes the worst."""
    at = int(torch.where(wrong, absolute_error(actual, expected), -1).argmax())
    return (
        f"{int(wrong.sum())} of {expected.numel()} differ, worst "
        f"{actual.flatten()[at].item()} for {expected.flatten()[at].item()}"
    )


def assert_same(actual: Any, expected: Any, lossy: bool = False) -> None:
    """Structure, dtypes and shapes must be equal, and tensors must have no :func:`mismatches`.

    Args:
        lossy: The model rounds to integers inside, so floats may have a relative error of 3%.
    """
    got, wanted = (
        [(str(path), leaf) for path, leaf in tree_flatten_with_path(result)[0]]
        for result in (actual, expected)
    )
    assert [path for path, _ in got] == [path for path, _ in wanted]
    for (path, a), (_, e) in zip(got, wanted, strict=True):
        if isinstance(e, float):
            torch.testing.assert_close(a, e, equal_nan=True)
        elif not isinstance(e, Tensor):
            assert (type(a), a) == (type(e), e)
        else:
            forms = [(x.dtype, x.shape, x.device, x.layout) for x in (a, e)]
            assert forms[0] == forms[1], f"{path}: {forms[0]} for {forms[1]}"
            if lossy and e.is_floating_point():
                assert e.isfinite().all(), f"{path}: the original's answer is not finite"
                error = relative_error(a, e)
                assert error <= LOSSY_TOLERANCE, f"{path}: the relative error is {error}"
            else:
                wrong = mismatches(a, e)
                assert not wrong.any(), f"{path}: {describe(a, e, wrong)}"
