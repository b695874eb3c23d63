"""The tests' reference and comparison, which use nothing of jitney's."""

import copy

import torch
from torch.utils._pytree import tree_leaves

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def as_torch_runs_it(path):
    """The file as a function, with torch's optimiser off. It leaves its arguments alone."""
    module = torch.jit.load(path).eval()

    def call(*args, **kwargs):
        with torch.no_grad(), torch.jit.optimized_execution(False):
            return module(*copy.deepcopy(args), **copy.deepcopy(kwargs))

    return call


def assert_same(actual, expected):
    """Each float is within a tolerance of its own size plus its tensor's mean size."""
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if not torch.is_tensor(wanted):
            assert got == wanted
            continue
        tolerance = TOLERANCES.get(wanted.dtype, 0)
        sizes = wanted[wanted.isfinite()].abs().double()
        slack = tolerance * float(sizes.mean()) if sizes.numel() else 0.0
        torch.testing.assert_close(got, wanted, rtol=tolerance, atol=slack, equal_nan=True)
