"""Calls an operator: computes its samples, folds it or lowers it, and tracks writes and views."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from jitney.export.graph.value import SampleRun, Value, sample_of, values_in
from jitney.export.script import containers, nested, operators, rounding
from jitney.export.script.context import Context
from jitney.export.script.dispatch import Dispatcher
from jitney.export.script.heap import UNSET, Cell, Columns, List, Tensor, View, may_alias, sharers
from jitney.export.script.primitives import DynamicString
from jitney.export.script.views import OperatorView, private_copy
from jitney.export.signals import Unsupported

# A constant result is not folded if it has more elements than this and is larger than its inputs.
_MAX_FOLDED = 2**14
_share_memory = torch._C._is_alias_of  # type: ignore[attr-defined]


class Calls:
    def __init__(self, vm: Context) -> None:
        self._vm, self._g = vm, vm.g
        self.dispatcher = Dispatcher(vm)
        #: If set, adds noise to the last bits of every result, to imitate another runtime.
        self.noise: torch.Generator | None = None
        #: If set, every operator computes in doubles, and its result is rounded once.
        self.in_doubles = False
        #: The location of an operator that sorted equal values while ``noise`` was set.
        self.tie: str | None = None

    def call(self, op: Any, given: Sequence[Any]) -> Any:
        """Calls ``op`` on heap values. ``given`` follows the schema, and may omit trailing
        defaults."""
        vm, info = self._vm, operators.info_of(op)
        given = [*given, *info.defaults[len(given) :]]
        if any(isinstance(argument, DynamicString) for argument in given):
            if info.name == "aten::add":
                return DynamicString("".join(given))
            raise Unsupported("it needs a string that is known only when the graph runs")
        if info.name in nested.OPERATORS and (result := nested.call(vm, info, given)) is not None:
            return result
        if info.writes:
            return self._call_writing(info, given)
        arguments = [
            containers.unwrap(self._vm, argument, info.takes_sequences) for argument in given
        ]
        if vm.node in vm.adjustments.unmerged and "dim" in info.names and info.splits:
            # The model writes to the parts, which is possible only if their number is fixed.
            self._g.static(
                self._g.size(arguments[0], self._g.static(arguments[info.names.index("dim")]))
            )
        if info.reads_only_metadata:
            return vm.loader.to_heap(info.run(*sample_of(arguments, self._g.sample_runs[0])))
        result = self.compute(info, arguments)
        return self._wrap(result, info, given, arguments, ())

    def concrete(self, value: Any) -> Any:
        """Converts a heap value to plain tensors and lists. Only for dry runs."""
        content = self._vm.heap.read(value) if isinstance(value, Cell) else value
        if isinstance(value, Tensor):
            return content.constant
        if isinstance(content, dict):
            return [self.concrete(member) for member in content.values()]
        return list(map(self.concrete, content)) if isinstance(content, tuple) else content

    def compute(
        self,
        info: operators.OperatorInfo,
        arguments: list[Any],
        run: Callable[..., Any] | None = None,
        lower: Callable[[dict[SampleRun, Any]], Any] | None = None,
    ) -> Any:
        """Folds or lowers an operator. The result has a :class:`Value` for each tensor, and for
        each number that is not constant.

        Args:
            run: Computes the samples, instead of the operator.
            lower: Takes the samples and returns the result, instead of the operator's lowerings.
        """
        g, run = self._g, run or info.run
        values = values_in(arguments)
        if any(value.padding is not None for value in values):
            raise Unsupported("it is given a nested tensor")
        if info.is_random(arguments):
            self._vm.fail(
                "it draws random numbers, so there is no single answer to check the export against"
            )
            lower = self.dispatcher.placeholder
        elif all(value.constant is not None for value in values):
            with g.attempt():
                sample_runs, g.sample_runs = g.sample_runs, g.sample_runs[:1]
                (result,) = self._vm.sample(run, arguments).values()
                g.sample_runs = sample_runs
            if self.noise is not None or self.in_doubles:
                result = self._rounded_otherwise(info, run, arguments, result)
            if g.dry_run is not None or _worth_folding(result, values, info):
                return tree_map(lambda x: g.constant(x) if torch.is_tensor(x) else x, result)
        samples = self._vm.sample(run, arguments)
        lowered = lower(samples) if lower else self.dispatcher.lower(info, arguments, samples)
        return self._with_samples(lowered, {run_id: samples[run_id] for run_id in g.sample_runs})

    def _rounded_otherwise(
        self,
        info: operators.OperatorInfo,
        run: Callable[..., Any],
        arguments: list[Any],
        result: Any,
    ) -> Any:
        samples, noise = sample_of(arguments, self._g.sample_runs[0]), self.noise
        made, given = ([x for x in tree_leaves(y) if torch.is_tensor(x)] for y in (result, samples))
        if not made or any(_share_memory(a, b) for a in made for b in given):
            return result
        if noise is None:
            return rounding.in_doubles(run, samples, result)
        if info.has_ties(samples):
            self.tie = self._g.location()
        return tree_map(lambda x: rounding.perturbed(x, noise, info.is_gated), result)

    def _with_samples(self, lowered: Any, samples: dict[SampleRun, Any]) -> Any:
        if isinstance(lowered, list | tuple):
            return type(lowered)(
                self._with_samples(item, {run_id: row[index] for run_id, row in samples.items()})
                for index, item in enumerate(lowered)
            )
        if not isinstance(lowered, Value):
            return lowered
        first = next(iter(samples.values()))
        if lowered.constant is not None:
            if not isinstance(first, torch.Tensor):
                return lowered.constant.tolist()
            # Keep torch's strides, which decide whether later operators return views.
            same = lowered.constant.stride() == first.stride()
            return (
                lowered
                if same or not torch.equal(lowered.constant, first)
                else self._g.constant(first)
            )
        return lowered.with_samples(samples)

    def _call_writing(self, info: operators.OperatorInfo, given: list[Any]) -> Any:
        heap = self._vm.heap
        target = given[info.writes[0]]
        if len(info.writes) > 1 or not isinstance(target, Tensor):
            raise Unsupported("it writes to several of its arguments, or to a list")
        arguments = [
            containers.unwrap(self._vm, argument, info.takes_sequences) for argument in given
        ]
        before = arguments[info.writes[0]]

        def run(*samples: Any) -> Any:
            own = list(samples)
            own[info.writes[0]] = copy = private_copy(samples[info.writes[0]])
            info.run(*own)
            return copy

        result = self.compute(info, arguments, run)
        first = self._g.sample_runs[0]
        if not info.reshapes and result.sample(first).shape == before.sample(first).shape:
            heap.write(target, self._g.with_shape_of(result, before))
        elif target.viewed or isinstance(target.content, View):
            raise Unsupported("it changes the shape of a tensor that has views, in place")
        else:
            heap.write(target, result)
        return target

    def _wrap(
        self,
        result: Any,
        info: operators.OperatorInfo,
        given: list[Any],
        arguments: list[Any],
        where: tuple[int, ...],
    ) -> Any:
        """Puts each tensor of a result in a cell: an argument's cell, a view of that, or a new
        cell."""
        if isinstance(result, list | tuple):
            items = tuple(
                self._wrap(item, info, given, arguments, (*where, index))
                for index, item in enumerate(result)
            )
            return items if isinstance(result, tuple) else List(items)
        if not isinstance(result, Value):
            return UNSET if result is UNSET else self._vm.loader.to_heap(result)
        sample_runs = self._g.sample_runs
        sample = result.sample(sample_runs[0])
        source = next((i for i, cell in enumerate(given) if isinstance(cell, Tensor)), None)
        if isinstance(sample, list):
            dynamic_list = List(Columns((result,), False, self._vm.node))
            if source is not None and result.sequence:
                may_alias(dynamic_list, sharers(given[source]), self._vm.node)
            return dynamic_list
        if not isinstance(sample, torch.Tensor):
            return result
        for index, cell in enumerate(given):
            if not isinstance(cell, Tensor):
                continue
            pairs = [
                (result.sample(run_id), arguments[index].sample(run_id)) for run_id in sample_runs
            ]
            if info.may_return_itself and all(a is b for a, b in pairs):
                return cell
            if all(_share_memory(a, b) for a, b in pairs):
                cell.viewed = True
                mapping = OperatorView(self._vm, self.compute, info, arguments, index, where)
                return Tensor(View(cell, mapping, arguments[index], result))
        return Tensor(result)


def _worth_folding(result: Any, inputs: list[Value], info: operators.OperatorInfo) -> bool:
    def volume(tensors: Any) -> int:
        return sum(
            x.nbytes if x.layout == torch.strided else 0 for x in tensors if torch.is_tensor(x)
        )

    made, given = volume(tree_leaves(result)), volume([value.constant for value in inputs])
    return made <= max(4 * _MAX_FOLDED, given) or not info.inflates
