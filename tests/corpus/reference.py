"""What tests and benchmarks judge answers against, and how. Nothing here uses jitney."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_flatten_with_path

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2}
_LOSSY_TOLERANCE = 3e-2


class Original:
    """A TorchScript file as torch runs it, with its optimiser off. Calls advance its state."""

    def __init__(self, path: Path) -> None:
        self.module = torch.jit.load(str(path)).eval()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The model may write to its inputs, and may return its state.
        args, kwargs = copy.deepcopy((args, kwargs))
        with torch.no_grad(), torch.jit.optimized_execution(False):
            return copy.deepcopy(self.module(*args, **kwargs))


def assert_same(actual: Any, expected: Any, lossy: bool = False) -> None:
    """Structure, dtypes and shapes must be equal, and so must all values but floats.

    A float may be off by its dtype's tolerance times its own size plus its tensor's mean size,
    since a sum that cancels keeps the rounding errors of its terms.

    Args:
        lossy: The model rounds to integers inside, so a tensor may be off by 3% of its norm.
    """
    got, wanted = (
        [(str(path), leaf) for path, leaf in tree_flatten_with_path(result)[0]]
        for result in (actual, expected)
    )
    assert [path for path, _ in got] == [path for path, _ in wanted]
    for (_, a), (_, e) in zip(got, wanted, strict=True):
        if isinstance(e, float):
            torch.testing.assert_close(a, e, equal_nan=True)
        elif not isinstance(e, torch.Tensor):
            assert (type(a), a) == (type(e), e)
        elif lossy and e.is_floating_point():
            assert (a.dtype, a.shape) == (e.dtype, e.shape)
            assert (a - e).norm() <= _LOSSY_TOLERANCE * e.norm()
        else:
            rtol = _TOLERANCES.get(e.dtype, 0.0)
            typical = float(e[e.isfinite()].double().abs().mean().nan_to_num())
            torch.testing.assert_close(a, e, rtol=rtol, atol=rtol * typical, equal_nan=True)
