"""Other results that an operator has an equal right to, which show how much rounding noise its
own result carries."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map

from jitney.export.script.operators import Operator

_SHAKES = 2


def _is_float(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point()


def shaken(value: Any, generator: torch.Generator, gated: bool = False) -> Any:
    """A copy with the last bits of floats changed. Whole numbers are exact, and stay.

    Args:
        gated: It comes from a fused recurrent layer. Runtimes compute the gates in those to the
            last bit of 1, however small they are.
    """
    if not _is_float(value):
        return value
    error = torch.randn(value.shape, generator=generator) * torch.finfo(value.dtype).eps
    moved = torch.where(value == value.round(), value, value * (1 + 4 * error).to(value))
    return moved + error.to(value) if gated else moved


def underflowed(result: Any) -> Any:
    """Each float32 moved by the least normal one, below which runtimes keep few digits or none."""
    least = torch.finfo(torch.float32).tiny
    return tree_map(lambda x: x + least if _is_float(x) and x.itemsize == 4 else x, result)


def in_doubles(run: Callable[..., Any], arguments: Sequence[Any], result: Any) -> Any:
    """``result`` as ``run`` gives it from doubles, which undoes cancellation inside an operator."""

    def narrowed(own: Any, wide: Any) -> Any:
        return torch.empty_like(own).copy_(wide) if _is_float(own) else own

    doubles = tree_map(lambda x: x.to(torch.float64, copy=True) if _is_float(x) else x, arguments)
    try:
        return tree_map(narrowed, result, run(*doubles))
    except (RuntimeError, ValueError):  # It takes no doubles, or gives another form for them.
        return result


def alternatives(about: Operator, arguments: Sequence[Any], result: Any) -> Iterator[Any]:
    """The result in doubles, after underflow, and for arguments whose last bits are changed."""
    yield in_doubles(about.run, arguments, result)
    yield underflowed(result)
    generator = torch.Generator().manual_seed(0)
    for _ in range(_SHAKES):
        try:
            other = about.run(*tree_map(lambda x: shaken(x, generator), arguments))
        except RuntimeError:  # The changed values are outside its domain.
            return
        yield tree_map(lambda x: shaken(x, generator, about.is_gated), other)
