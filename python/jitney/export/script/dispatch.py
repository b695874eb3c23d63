"""Chooses a lowering for an operator.

A *route* is a source of lowerings. They are tried in this order: the user's, jitney's,
onnxscript's, and torch's decompositions.
"""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_map

from jitney.export.graph import sizes
from jitney.export.graph.builder import Builder
from jitney.export.graph.dtypes import dtype_of
from jitney.export.graph.value import SampleRun, Value, sample_of, values_in
from jitney.export.lowerings import complex_numbers, registry, torch_quantized, torchlib
from jitney.export.script import (
    containers,
    operator_check,
    operators,
    rounding,
    torch_decompositions,
)
from jitney.export.script.context import Context
from jitney.export.script.heap import UNSET, Columns, List, Tensor
from jitney.export.script.operators import OperatorInfo
from jitney.export.signals import Declined, Fork, PathRefused, Restart, Unmergeable, Unsupported

_LOG = logging.getLogger("jitney.export")

Samples = dict[SampleRun, Any]
#: A lowering, which takes the builder, the positional arguments and the keyword arguments.
Direct = Callable[[Builder, list[Any], dict[str, Any]], Any]


def _alternatives(
    info: OperatorInfo, arguments: list[Any], samples: Samples, run_id: SampleRun
) -> Iterator[Any]:
    return rounding.alternatives(info, sample_of(arguments, run_id), samples[run_id])


class Dispatcher:
    def __init__(self, vm: Context) -> None:
        self._vm, self._g = vm, vm.g
        #: The operators that took each route.
        self.taken: dict[str, Counter[str]] = {}
        #: Whether some lowering rounds differently from its operator.
        self.lossy = False
        #: The operators with such a lowering that round values to integers.
        self.rounding: set[str] = set()
        self._decomposing: list[Any] = []

    def lower(self, info: OperatorInfo, arguments: list[Any], samples: Samples) -> Any:
        g = self._g
        # The reasons that lowerings gave for failing, and the unexpected exceptions of others.
        problems: list[str] = []
        crashes: list[str] = []
        # If no route works, try again with the inputs' sizes fixed: the last size, all but the
        # first, and then all.
        for fixed in (slice(0), slice(-1, None), slice(1, None), slice(None)):
            for route, attempt in self._routes(info, arguments, samples[g.sample_runs[0]]):
                mark, failures = self._vm.heap.mark(), len(self._vm.failures)
                try:
                    with g.attempt():
                        given = tree_map(functools.partial(self._fix_sizes, fixed), arguments)
                        g.result = samples[g.sample_runs[0]]
                        result = self._conform(attempt(given, samples), samples[g.sample_runs[0]])
                except (Fork, Restart):
                    raise
                except Exception as error:  # A library's lowering may fail in any way.
                    self._vm.heap.undo(mark)
                    del self._vm.failures[failures:]
                    _LOG.debug("%s by %s", g.location(), route, exc_info=True)
                    if not isinstance(error, Unsupported | PathRefused | Unmergeable):
                        # torch appends a C++ stack trace to some errors.
                        cause = str(error).strip().partition("\n")[0]
                        crashes.append(f"{route} fails with {type(error).__name__}: {cause}")
                    elif not isinstance(error, Declined):
                        problems.append(str(error))
                    continue
                self.taken.setdefault(route, Counter())[info.name] += 1
                return result
            if not problems and not crashes:
                break
        if problems or not crashes:
            self._vm.fail(problems[0] if problems else "ONNX has no such operator")
        elif not any(value.name.startswith("_missing") for value in values_in(arguments)):
            self._vm.fail(f"no lowering takes these arguments ({crashes[0]})")
        return self.placeholder(samples)

    def placeholder(self, samples: Samples) -> Any:
        """Makes a dummy for a result that could not be lowered, so that the conversion can go on
        and report later failures too."""

        def make(sample: Any) -> Any:
            if not isinstance(sample, torch.Tensor | bool | int | float):
                return sample
            shape = sizes.name_unknowns([None] * getattr(sample, "ndim", 0))
            return Value(self._g, f"_missing{sizes.serial()}", dtype_of(sample), shape)

        return tree_map(make, samples[self._g.sample_runs[0]])

    def _routes(
        self, info: OperatorInfo, arguments: list[Any], result: Any
    ) -> Iterator[tuple[str, Callable[[list[Any], Samples], Any]]]:
        pure = None if info.pure is None else operators.info_of(info.pure)
        entries = registry.find(info.pure_name, (pure or info).schema.overload_name)
        library = None if pure is None else torchlib.find(pure.op)
        if complex_numbers.involved(arguments, result) or info.name.startswith("aten::fft_i"):
            real = next((x for x in entries if isinstance(x, registry.Lowering)), library)
            if (lowering := complex_numbers.find(info.pure_name, real)) is not None:
                yield "jitney", functools.partial(self._run_lowering, info, lowering, None)
            entries, library = [x for x in entries if isinstance(x, registry.Decomposition)], None
        for entry in entries:
            if isinstance(entry, registry.Lowering):
                yield entry.route, functools.partial(self._run_lowering, info, entry, entry.lossy)
            else:
                yield entry.route, functools.partial(self._run_decomposition, info, entry.function)
        if library is not None:
            yield "onnxscript", functools.partial(self._run_lowering, info, library, None)
        if pure is None:
            return
        if pure.op not in self._decomposing and torch_decompositions.exists(pure.op):
            yield "decomposition", functools.partial(self._run_torch_decomposition, info, pure)

    def _run_lowering(
        self,
        info: OperatorInfo,
        lower: Direct,
        rounds: Callable[..., bool] | None,
        arguments: list[Any],
        samples: Samples,
    ) -> Any:
        g = self._g
        result = lower(g, *info.split(arguments))
        lossy = rounds is not None and rounds(*arguments)
        if self._vm.adjustments.check_operators:

            def again(other: Builder, given: list[Any]) -> Any:
                other.result = samples[other.sample_runs[0]]
                return self._conform(lower(other, *info.split(given)), other.result, other)

            clear = [
                run_id
                for run_id in g.sample_runs
                if not info.has_ties(sample_of(arguments, run_id))
            ]
            others = functools.partial(_alternatives, info, arguments, samples)
            operator_check.check(
                g, again, arguments, {run_id: samples[run_id] for run_id in clear}, others, lossy
            )
        if lossy:
            self.lossy = True
            self.rounding.add(info.name)
        return result

    def _run_decomposition(
        self,
        info: OperatorInfo,
        decomposition: Callable[..., Any],
        arguments: list[Any],
        samples: Samples,
    ) -> Any:
        positional, keywords = info.split(arguments)
        (result,) = self._vm.call_scripted(
            decomposition, [self._to_heap(x) for x in (*positional, *keywords.values())]
        )
        return self._checked(info, arguments, result, samples)

    def _run_torch_decomposition(
        self, info: OperatorInfo, pure: OperatorInfo, arguments: list[Any], samples: Samples
    ) -> Any:
        self._decomposing.append(pure.op)
        try:
            with self._vm.decomposing():
                result = torch_decompositions.replay(
                    self._vm, pure, *info.split(arguments), self._to_heap
                )
        finally:
            self._decomposing.pop()
        return self._checked(info, arguments, result, samples)

    def _checked(
        self, info: OperatorInfo, arguments: list[Any], cells: Any, samples: Samples
    ) -> Any:
        """Returns a decomposition's result, after checking that its samples equal the
        operator's."""
        result = containers.unwrap(self._vm, cells)
        for run_id in () if self._g.speculative else self._g.sample_runs:
            if not info.has_ties(sample_of(arguments, run_id)):
                others = _alternatives(info, arguments, samples, run_id)
                operator_check.compare(sample_of(result, run_id), samples[run_id], others)
        return result

    def _to_heap(self, argument: Any) -> Any:
        """The inverse of :func:`containers.unwrap`."""
        if isinstance(argument, list):
            return List(tuple(map(self._to_heap, argument)))
        if not isinstance(argument, Value):
            return argument
        sample = argument.sample(self._g.sample_runs[0])
        if isinstance(sample, list):
            return List(Columns((argument,), False, self._vm.node))
        return Tensor(argument) if isinstance(sample, torch.Tensor) else argument

    def _fix_sizes(self, axes: slice, value: Any) -> Any:
        if not isinstance(value, Value) or value.sequence or value.constant is not None:
            return value
        dims = list(value.dims)
        for axis in range(value.rank)[axes]:
            dims[axis] = self._g.static(self._g.size(value, axis))
        return replace(value, shape=tuple(dims))

    def _conform(self, result: Any, sample: Any, g: Builder | None = None) -> Any:
        """Converts a lowering's result to the dtypes and ranks of the operator's own result."""
        g = g or self._g
        if result is None and sample is not None:  # An extra result that only gradients need.
            return UNSET
        if isinstance(sample, list) and isinstance(result, Value):
            return result
        if isinstance(sample, list | tuple):
            if not isinstance(result, list | tuple) or len(result) != len(sample):
                raise Unsupported("its lowering returns the wrong number of results")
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
            return replace(value, shape=sizes.name_unknowns([None] * len(shape)))
        if len(shape) != value.rank and set(shape) | set(value.dims) <= {1}:
            return g.reshape(value, shape)
        pairs = zip(value.dims, shape, strict=False)
        if len(shape) != value.rank or any(isinstance(a, int) and a != b for a, b in pairs):
            raise Unsupported(f"its lowering does not give the shape {list(shape)}")
        return value
