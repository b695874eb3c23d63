"""Lowers an operator by the first route that works."""

from __future__ import annotations

import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_map

from jitney.export.graph import sizes
from jitney.export.graph.builder import Builder
from jitney.export.graph.dtypes import dtype_of
from jitney.export.graph.value import Value, World, sample_of, values_in
from jitney.export.lowerings import complex_numbers, registry, torch_quantized, torchlib
from jitney.export.script import auditing, decompositions, operators, rounding, syntax
from jitney.export.script.heap import UNSET, Columns, List, Tensor
from jitney.export.script.operators import Operator
from jitney.export.signals import Declined, Fork, Restart, Stop, Unmergeable, Unsupported

if TYPE_CHECKING:
    from jitney.export.script.interpreter import Interpreter

_LOG = logging.getLogger("jitney.export")

Samples = dict[World, Any]
#: Takes the builder, and the arguments by position and by name.
Direct = Callable[[Builder, list[Any], dict[str, Any]], Any]


@functools.cache
def _scripted(function: Callable[..., Any]) -> syntax.Block:
    return syntax.parse(torch.jit.script(function).graph)


def _alternatives(
    about: Operator, arguments: list[Any], samples: Samples, world: World
) -> Iterator[Any]:
    return rounding.alternatives(about, sample_of(arguments, world), samples[world])


class Routes:
    def __init__(self, vm: Interpreter) -> None:
        self._vm, self._g = vm, vm.g
        #: The operators that took each route.
        self.taken: dict[str, Counter[str]] = {}
        #: Whether some lowering rounds otherwise than its operator.
        self.lossy = False
        #: The operators among those that round values to integers.
        self.rounding: set[str] = set()
        self._open: list[Any] = []

    def lower(self, about: Operator, arguments: list[Any], samples: Samples) -> Any:
        g = self._g
        # Why lowerings refused, and how the routes through other libraries broke down.
        problems: list[str] = []
        crashes: list[str] = []
        # An operator that needs its sizes has them fixed: the last one, all but the first, or all.
        for fixed in (slice(0), slice(-1, None), slice(1, None), slice(None)):
            for route, attempt in self._routes(about, arguments, samples[g.worlds[0]]):
                mark, failures = self._vm.heap.mark(), len(self._vm.failures)
                try:
                    with g.attempt():
                        given = tree_map(functools.partial(self._fix, fixed), arguments)
                        g.result = samples[g.worlds[0]]
                        result = self._conform(attempt(given, samples), samples[g.worlds[0]])
                except (Fork, Restart):
                    raise
                except Exception as error:  # A library's lowering may fail in any way.
                    self._vm.heap.undo(mark)
                    del self._vm.failures[failures:]
                    _LOG.debug("%s by %s", g.place(), route, exc_info=True)
                    if not isinstance(error, Unsupported | Stop | Unmergeable):
                        # torch appends a C++ stack trace to some errors.
                        cause = str(error).strip().partition("\n")[0]
                        crashes.append(f"{route} fails with {type(error).__name__}: {cause}")
                    elif not isinstance(error, Declined):
                        problems.append(str(error))
                    continue
                self.taken.setdefault(route, Counter())[about.name] += 1
                return result
            if not problems and not crashes:
                break
        if problems or not crashes:
            self._vm.fail(problems[0] if problems else "ONNX has no such operator")
        elif not any(value.name.startswith("_missing") for value in values_in(arguments)):
            self._vm.fail(f"no lowering takes these arguments ({crashes[0]})")
        return self.placeholder(samples)

    def placeholder(self, samples: Samples) -> Any:
        """Stands for a result that could not be lowered, so that later failures are found too."""

        def make(sample: Any) -> Any:
            if not isinstance(sample, torch.Tensor | bool | int | float):
                return sample
            shape = sizes.settle([None] * getattr(sample, "ndim", 0))
            return Value(self._g, f"_missing{sizes.serial()}", dtype_of(sample), shape)

        return tree_map(make, samples[self._g.worlds[0]])

    def follow(self, recipe: Callable[..., Any], arguments: Sequence[Any]) -> list[Any]:
        """Converts a scriptable function as part of the model."""
        vm, block = self._vm, _scripted(recipe)
        outer, vm.in_recipe = vm.in_recipe, True
        try:
            return vm.run_block(block, arguments[: len(block.inputs)], last_resort=True)
        finally:
            vm.in_recipe = outer

    def _routes(
        self, about: Operator, arguments: list[Any], result: Any
    ) -> Iterator[tuple[str, Callable[[list[Any], Samples], Any]]]:
        pure = None if about.pure is None else operators.about(about.pure)
        entries = registry.find(about.pure_name, (pure or about).schema.overload_name)
        library = None if pure is None else torchlib.find(pure.op)
        if complex_numbers.involved(arguments, result) or about.name.startswith("aten::fft_i"):
            real = next((x for x in entries if isinstance(x, registry.Lowering)), library)
            if (lowering := complex_numbers.find(about.pure_name, real)) is not None:
                yield "jitney", functools.partial(self._direct, about, lowering, None)
            entries, library = [x for x in entries if isinstance(x, registry.Recipe)], None
        for entry in entries:
            if isinstance(entry, registry.Lowering):
                yield entry.route, functools.partial(self._direct, about, entry, entry.lossy)
            else:
                yield entry.route, functools.partial(self._recipe, about, entry.function)
        if library is not None:
            yield "onnxscript", functools.partial(self._direct, about, library, None)
        if pure is None:
            return
        if pure.op not in self._open and decompositions.exists(pure.op):
            yield "decomposition", functools.partial(self._decompose, about, pure)

    def _direct(
        self,
        about: Operator,
        lower: Direct,
        rounds: Callable[..., bool] | None,
        arguments: list[Any],
        samples: Samples,
    ) -> Any:
        g = self._g
        result = lower(g, *about.split(arguments))
        lossy = rounds is not None and rounds(*arguments)
        if self._vm.advice.audit:

            def again(other: Builder, given: list[Any]) -> Any:
                other.result = samples[other.worlds[0]]
                return self._conform(lower(other, *about.split(given)), other.result, other)

            clear = [w for w in g.worlds if not about.has_ties(sample_of(arguments, w))]
            others = functools.partial(_alternatives, about, arguments, samples)
            auditing.check(g, again, arguments, {w: samples[w] for w in clear}, others, lossy)
        if lossy:
            self.lossy = True
            self.rounding.add(about.name)
        return result

    def _recipe(
        self, about: Operator, recipe: Callable[..., Any], arguments: list[Any], samples: Samples
    ) -> Any:
        positional, keywords = about.split(arguments)
        (result,) = self.follow(recipe, [self._cell(x) for x in (*positional, *keywords.values())])
        return self._checked(about, arguments, result, samples)

    def _decompose(
        self, about: Operator, pure: Operator, arguments: list[Any], samples: Samples
    ) -> Any:
        vm = self._vm
        outer, vm.in_recipe = vm.in_recipe, True
        self._open.append(pure.op)
        try:
            result = decompositions.replay(vm, pure, *about.split(arguments), self._cell)
        finally:
            vm.in_recipe = outer
            self._open.pop()
        return self._checked(about, arguments, result, samples)

    def _checked(self, about: Operator, arguments: list[Any], cells: Any, samples: Samples) -> Any:
        """Other operators have run in its place, so their samples must be its own."""
        result = self._vm.calls.unwrap(cells)
        for world in () if self._g.speculative else self._g.worlds:
            if not about.has_ties(sample_of(arguments, world)):
                others = _alternatives(about, arguments, samples, world)
                auditing.compare(sample_of(result, world), samples[world], others)
        return result

    def _cell(self, argument: Any) -> Any:
        """The inverse of ``unwrap``."""
        if isinstance(argument, list):
            return List(tuple(map(self._cell, argument)))
        if not isinstance(argument, Value):
            return argument
        sample = argument.sample(self._g.worlds[0])
        if isinstance(sample, list):
            return List(Columns((argument,), False, self._vm.node))
        return Tensor(argument) if isinstance(sample, torch.Tensor) else argument

    def _fix(self, axes: slice, value: Any) -> Any:
        if not isinstance(value, Value) or value.sequence or value.constant is not None:
            return value
        dims = list(value.dims)
        for axis in range(value.rank)[axes]:
            dims[axis] = self._g.static(self._g.size(value, axis))
        return replace(value, shape=tuple(dims))

    def _conform(self, result: Any, sample: Any, g: Builder | None = None) -> Any:
        """Gives a lowering's result the dtypes and ranks of the operator's."""
        g = g or self._g
        if result is None and sample is not None:  # A by-product that only gradients need.
            return UNSET
        if isinstance(sample, list) and isinstance(result, Value):
            return result
        if isinstance(sample, list | tuple):
            if not isinstance(result, list | tuple) or len(result) != len(sample):
                raise Unsupported("its lowering gives another number of results")
            items = [self._conform(*pair, g) for pair in zip(result, sample, strict=True)]
            return items if isinstance(sample, list) else tuple(items)
        if sample is None or (not isinstance(result, Value) and not torch.is_tensor(sample)):
            return None if sample is None else type(sample)(result)
        value = g.cast(result, dtype_of(sample))
        self.lossy |= value.dtype in (torch.float16, torch.bfloat16)
        if getattr(sample, "is_quantized", False):
            value, self.lossy = torch_quantized.on_grid(g, value, sample), True
        shape = tuple(getattr(sample, "shape", ()))
        if value.shape is None:
            return replace(value, shape=sizes.settle([None] * len(shape)))
        if len(shape) != value.rank and set(shape) | set(value.dims) <= {1}:
            return g.reshape(value, shape)
        pairs = zip(value.dims, shape, strict=False)
        if len(shape) != value.rank or any(isinstance(a, int) and a != b for a, b in pairs):
            raise Unsupported(f"its lowering does not give the shape {list(shape)}")
        return value
