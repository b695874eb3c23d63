"""Recomputes an operator's result with different rounding, to measure how much noise it carries."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map

from jitney.export.script.operators import OperatorInfo

_PERTURBATIONS = 2


def _is_float(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point()


def perturbed(value: Any, generator: torch.Generator, gated: bool = False) -> Any:
    """Returns a copy with noise in the last bits of its floats. Whole numbers are exact, and do not
    change.

    Args:
        gated: The value comes from a fused recurrent layer. Runtimes compute its gates with an
            absolute error of about one epsilon, however small the gates are.
    """
    if not _is_float(value):
        return value
    error = torch.randn(value.shape, generator=generator) * torch.finfo(value.dtype).eps
    moved = torch.where(value == value.round(), value, value * (1 + 4 * error).to(value))
    return moved + error.to(value) if gated else moved


def underflowed(result: Any) -> Any:
    """Adds the smallest normal float32 to each float32, since runtimes may flush smaller values to
    zero."""
    least = torch.finfo(torch.float32).tiny
    return tree_map(lambda x: x + least if _is_float(x) and x.itemsize == 4 else x, result)


def in_doubles(run: Callable[..., Any], arguments: Sequence[Any], result: Any) -> Any:
    """Recomputes ``result`` from double arguments, which avoids cancellation inside the
    operator."""

    def narrowed(own: Any, wide: Any) -> Any:
        return torch.empty_like(own).copy_(wide) if _is_float(own) else own

    doubles = tree_map(lambda x: x.to(torch.float64, copy=True) if _is_float(x) else x, arguments)
    try:
        return tree_map(narrowed, result, run(*doubles))
    # The operator takes no doubles, or its result then has another structure.
    except (RuntimeError, ValueError):
        return result


def alternatives(info: OperatorInfo, arguments: Sequence[Any], result: Any) -> Iterator[Any]:
    """Yields the result computed in doubles, after underflow, and from perturbed arguments."""
    yield in_doubles(info.run, arguments, result)
    yield underflowed(result)
    generator = torch.Generator().manual_seed(0)
    for _ in range(_PERTURBATIONS):
        try:
            other = info.run(*tree_map(lambda x: perturbed(x, generator), arguments))
        except RuntimeError:  # The perturbed values are outside the operator's domain.
            return
        yield tree_map(lambda x: perturbed(x, generator, info.is_gated), other)
