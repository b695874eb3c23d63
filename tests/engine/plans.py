"""Checks of what ran on the engine.

A failed check on the first call, or an operator that the engine refuses, falls back to torch. That
would pass any test of answers, so the tests look at the plan too.
"""

from torch import nn

# These steps only change a layout or a dtype. How many a plan needs depends on the vector width.
LAYOUT_KERNELS = {"copy", "fill", "convert"}
CONVOLUTION_KERNELS = {"convolution", "winograd", "depthwise"}


def frozen(module):
    """The module in eval mode, with batch norms that are not the identity."""
    for part in module.modules():
        if isinstance(part, nn.BatchNorm2d):
            for values in (part.running_mean, part.running_var, part.weight, part.bias):
                values.data.uniform_(0.5, 2)
    return module.eval().requires_grad_(False)


def assert_rewritten(model):
    lines = model.info.optimizations
    assert not [line for line in lines if line.startswith(("none", "not "))], lines


def _steps(model, inputs):
    steps = model.explain(*inputs).steps
    assert_rewritten(model)
    return steps


def kernels(model, *inputs):
    """The engine's kernels that a call runs, in order, without the LAYOUT_KERNELS."""
    return _kernels_among(_steps(model, inputs))


def compiled_kernels(model, *inputs):
    """The same, for a call that must leave nothing to torch."""
    steps = _steps(model, inputs)
    left = [(step.operator, step.reason) for step in steps if step.kernel is None]
    assert steps, "the plan is empty"
    assert not left, f"torch ran {left}"
    return _kernels_among(steps)


def left_to_torch(model, *inputs):
    """The reason for each operator that torch runs in a call."""
    return {step.operator: step.reason for step in _steps(model, inputs) if step.kernel is None}


def _kernels_among(steps):
    return [step.kernel for step in steps if step.kernel and step.kernel not in LAYOUT_KERNELS]
