"""Runs a saved model beside the module that it came from."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from jitney._modules import copy_module
from jitney._nested import map_leaves
from jitney.comparison import difference
from jitney.errors import ExportError, InputError, ModelWarning
from jitney.model import Model
from jitney.probing import Mismatch, Values

Call = tuple[tuple[Any, ...], dict[str, Any]]


def fresh(call: Call) -> Call:
    """A copy that a module may write to."""
    copy: Call = map_leaves(call, lambda v: v.clone() if isinstance(v, torch.Tensor) else v)
    return copy


class Checker:
    """Every tensor in ``call`` must be a separate object."""

    def __init__(self, module: torch.nn.Module, saved: Model, call: Call) -> None:
        self._module = module
        self._copy = copy_module(module).eval()
        self._saved = saved
        self._call = call
        self.example = saved.name_inputs(*call[0], **call[1])
        #: The latest that :meth:`run` raised.
        self.mismatch: Mismatch | None = None

    def check(self, traced: bool) -> None:
        """Raises :class:`Mismatch` unless the two agree at the example's sizes."""
        try:
            self.run(self.example, repeats=3)  # Repeats show state that was lost.
        except InputError as error:
            raise ExportError(f"the module fails on the example: {error}") from error
        if not traced:
            return
        for inputs in other_values(self.example):
            try:
                self.run(inputs)
            except InputError:
                continue
            except Mismatch as mismatch:
                raise Mismatch(f"on other values than the example's, {mismatch}") from None
        with _DataReads() as reads:  # type: ignore[no-untyped-call]
            args, kwargs = fresh(self._call)
            self._original()(*args, **kwargs)
        if reads.seen:
            warnings.warn(
                "the module was traced, and it reads tensor values into Python, where a trace "
                "cannot follow. It matched on every input tried; script it to be sure",
                ModelWarning,
                stacklevel=3,
            )

    def run(self, inputs: Values, repeats: int = 1) -> Values:
        """The saved model's outputs, as a :data:`jitney.probing.Run`."""
        replacements = {
            id(old): inputs[name]
            for name, old in self.example.items()
            if isinstance(old, torch.Tensor)
        }
        call = map_leaves(self._call, lambda value: replacements.get(id(value), value))
        original, stream = self._original(), self._saved.stream()
        for _ in range(repeats):
            args, kwargs = fresh(call)
            try:
                # Both draw the same random numbers.
                with torch.random.fork_rng(devices=[]):
                    expected = original(*args, **kwargs)
            except Exception as error:
                raise InputError(str(error)) from error
            try:
                outputs = stream.infer(inputs)
                problem = difference(outputs, expected)
            except InputError as error:
                problem = str(error)
            if problem:
                self.mismatch = Mismatch(problem)
                raise self.mismatch
        return outputs

    def _original(self) -> torch.nn.Module:
        return copy_module(self._module).eval() if self._saved.stateful else self._copy


def other_values(example: Values) -> Iterator[Values]:
    """Inputs that take the other side of common tests on data."""
    generator = torch.Generator().manual_seed(0)

    def variants(x: torch.Tensor) -> list[torch.Tensor]:
        shuffled = x.flatten()[torch.randperm(x.numel(), generator=generator)].view(x.shape)
        if not x.is_floating_point():
            return [shuffled, torch.zeros_like(x), torch.ones_like(x)]
        noise = torch.randn(x.shape, generator=generator).to(x)
        return [shuffled, torch.zeros_like(x), -x, noise, 255 * x.abs() + 1, -255 * x.abs() - 1]

    for name, value in example.items():
        if isinstance(value, torch.Tensor):
            yield from (example | {name: variant} for variant in variants(value))


class _DataReads(TorchDispatchMode):
    seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= func is torch.ops.aten._local_scalar_dense.default
        return func(*args, **(kwargs or {}))
