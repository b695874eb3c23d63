"""Calls an operator: computes its samples, folds it or lowers it, and tracks writes and views."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from jitney.export.graph.value import Value, World, sample_of, values_in
from jitney.export.script import containers, nested, operators, rounding
from jitney.export.script.heap import UNSET, Cell, Columns, List, Tensor, View, may_alias, sharers
from jitney.export.script.primitives import OpenText
from jitney.export.script.routes import Routes
from jitney.export.script.views import ViewWindow, private_copy
from jitney.export.signals import Raised, Restart, Stop, Unsupported

if TYPE_CHECKING:
    from jitney.export.script.interpreter import Interpreter

# A constant that is larger than this, and than what it was made from, is computed in the graph.
_MAX_FOLDED = 2**14
_share_memory = torch._C._is_alias_of  # type: ignore[attr-defined]


class Calls:
    def __init__(self, vm: Interpreter) -> None:
        self._vm, self._g = vm, vm.g
        self.routes = Routes(vm)
        #: While set, it moves the last bits of every result, as another runtime would.
        self.noise: torch.Generator | None = None
        #: While set, every operator computes in doubles, and its result is rounded once.
        self.in_doubles = False
        #: Where equal values were sorted meanwhile.
        self.tie: str | None = None

    def keep_apart(self, node: Any) -> None:
        raise Restart(node)

    def call(self, op: Any, given: Sequence[Any]) -> Any:
        """``given`` follows the schema, and may stop where the rest have defaults."""
        vm, about = self._vm, operators.about(op)
        given = [*given, *about.defaults[len(given) :]]
        if any(isinstance(argument, OpenText) for argument in given):
            if about.name == "aten::add":
                return OpenText("".join(given))
            raise Unsupported("it needs a string that is known only when the graph runs")
        if about.name in nested.OPERATORS and (result := nested.call(vm, about, given)) is not None:
            return result
        if about.writes:
            return self._call_writing(about, given)
        arguments = [self.unwrap(argument, about.takes_sequences) for argument in given]
        if vm.node in vm.advice.apart and "dim" in about.names and about.splits:
            # Its parts are written to, which only those of a list of known length can be.
            self._g.static(
                self._g.size(arguments[0], self._g.static(arguments[about.names.index("dim")]))
            )
        if about.describes:
            return vm.saved.lift(about.run(*sample_of(arguments, self._g.worlds[0])))
        result = self.compute(about, arguments)
        return self._wrap(result, about, given, arguments, ())

    def unwrap(self, value: Any, sequences: bool = False) -> Any:
        """As a lowering takes it: values, numbers and lists of them."""
        vm = self._vm
        if isinstance(value, Tensor):
            return vm.heap.read(value)
        if isinstance(value, List):
            content = vm.heap.read(value)
            if sequences and isinstance(content, Columns) and not content.tupled:
                return content.parts[0]
            return [self.unwrap(member) for member in containers.members(vm, value)]
        if isinstance(value, list | tuple):
            return type(value)(map(self.unwrap, value))
        if isinstance(value, Cell) or value is UNSET:
            raise Unsupported("one of its arguments has no form in ONNX")
        return self._g.known(value)

    def concrete(self, value: Any) -> Any:
        """In a rehearsal, a value as Python would have it."""
        content = self._vm.heap.read(value) if isinstance(value, Cell) else value
        if isinstance(value, Tensor):
            return content.constant
        if isinstance(content, dict):
            return [self.concrete(member) for member in content.values()]
        return list(map(self.concrete, content)) if isinstance(content, tuple) else content

    def sample(self, run: Callable[..., Any], arguments: Sequence[Any]) -> dict[World, Any]:
        """What ``run`` gives in each world. The worlds in which it fails end here."""
        g, results, problem = self._g, {}, ""
        for world in g.worlds:
            try:
                results[world] = run(*sample_of(list(arguments), world))
            except Unsupported:
                raise
            except Exception as error:
                problem = next(iter(str(error).splitlines()), "")
        if not results:
            certain = all(value.constant is not None for value in values_in(arguments))
            raise (Raised if certain else Stop)(f"{g.place()} fails: {problem}")
        g.worlds = list(results)
        return results

    def compute(
        self,
        about: operators.Operator,
        arguments: list[Any],
        run: Callable[..., Any] | None = None,
        lower: Callable[[dict[World, Any]], Any] | None = None,
    ) -> Any:
        """The operator's result, with a value for each tensor and for each number that varies.

        Args:
            run: Gives its samples, in the operator's place.
            lower: Takes those and gives the result, in the place of the operator's routes.
        """
        g, run = self._g, run or about.run
        values = values_in(arguments)
        if any(value.padding is not None for value in values):
            raise Unsupported("it is given a nested tensor")
        if about.is_random(arguments):
            self._vm.fail("it draws random numbers, so the model has no one answer to match")
            lower = self.routes.placeholder
        elif all(value.constant is not None for value in values):
            with g.attempt():
                worlds, g.worlds = g.worlds, g.worlds[:1]
                (result,) = self.sample(run, arguments).values()
                g.worlds = worlds
            if self.noise is not None or self.in_doubles:
                result = self._rounded_otherwise(about, run, arguments, result)
            if g.rehearsal is not None or _worth_folding(result, values, about):
                return tree_map(lambda x: g.constant(x) if torch.is_tensor(x) else x, result)
        samples = self.sample(run, arguments)
        lowered = lower(samples) if lower else self.routes.lower(about, arguments, samples)
        return self._with_samples(lowered, {world: samples[world] for world in g.worlds})

    def _rounded_otherwise(
        self, about: operators.Operator, run: Callable[..., Any], arguments: list[Any], result: Any
    ) -> Any:
        samples, noise = sample_of(arguments, self._g.worlds[0]), self.noise
        made, given = ([x for x in tree_leaves(y) if torch.is_tensor(x)] for y in (result, samples))
        if not made or any(_share_memory(a, b) for a in made for b in given):
            return result
        if noise is None:
            return rounding.in_doubles(run, samples, result)
        if about.has_ties(samples):
            self.tie = self._g.place()
        return tree_map(lambda x: rounding.shaken(x, noise, about.is_gated), result)

    def _with_samples(self, lowered: Any, samples: dict[World, Any]) -> Any:
        if isinstance(lowered, list | tuple):
            return type(lowered)(
                self._with_samples(item, {world: row[index] for world, row in samples.items()})
                for index, item in enumerate(lowered)
            )
        if not isinstance(lowered, Value):
            return lowered
        first = next(iter(samples.values()))
        if lowered.constant is not None:
            if not isinstance(first, torch.Tensor):
                return lowered.constant.tolist()
            # Whether later operators give views depends on strides.
            same = lowered.constant.stride() == first.stride()
            return (
                lowered
                if same or not torch.equal(lowered.constant, first)
                else self._g.constant(first)
            )
        return lowered.with_samples(samples)

    def _call_writing(self, about: operators.Operator, given: list[Any]) -> Any:
        heap = self._vm.heap
        target = given[about.writes[0]]
        if len(about.writes) > 1 or not isinstance(target, Tensor):
            raise Unsupported("it writes to several of its arguments, or to a list")
        arguments = [self.unwrap(argument, about.takes_sequences) for argument in given]
        before = arguments[about.writes[0]]

        def run(*samples: Any) -> Any:
            own = list(samples)
            own[about.writes[0]] = copy = private_copy(samples[about.writes[0]])
            about.run(*own)
            return copy

        result = self.compute(about, arguments, run)
        first = self._g.worlds[0]
        if not about.reshapes and result.sample(first).shape == before.sample(first).shape:
            heap.write(target, self._g.like(result, before))
        elif target.viewed or isinstance(target.content, View):
            raise Unsupported("it changes the shape of a tensor that has views, in place")
        else:
            heap.write(target, result)
        return target

    def _wrap(
        self,
        result: Any,
        about: operators.Operator,
        given: list[Any],
        arguments: list[Any],
        where: tuple[int, ...],
    ) -> Any:
        """Puts each tensor in a cell: its argument's own, a view of that, or a new one."""
        if isinstance(result, list | tuple):
            items = tuple(
                self._wrap(item, about, given, arguments, (*where, index))
                for index, item in enumerate(result)
            )
            return items if isinstance(result, tuple) else List(items)
        if not isinstance(result, Value):
            return UNSET if result is UNSET else self._vm.saved.lift(result)
        worlds = self._g.worlds
        sample = result.sample(worlds[0])
        source = next((i for i, cell in enumerate(given) if isinstance(cell, Tensor)), None)
        if isinstance(sample, list):
            open_list = List(Columns((result,), False, self._vm.node))
            if source is not None and result.sequence:
                may_alias(open_list, sharers(given[source]), self._vm.node)
            return open_list
        if not isinstance(sample, torch.Tensor):
            return result
        for index, cell in enumerate(given):
            if not isinstance(cell, Tensor):
                continue
            pairs = [(result.sample(w), arguments[index].sample(w)) for w in worlds]
            if about.may_return_itself and all(a is b for a, b in pairs):
                return cell
            if all(_share_memory(a, b) for a, b in pairs):
                cell.viewed = True
                window = ViewWindow(self._vm, about, arguments, index, where)
                return Tensor(View(cell, window, arguments[index], result))
        return Tensor(result)


def _worth_folding(result: Any, inputs: list[Value], about: operators.Operator) -> bool:
    def volume(tensors: Any) -> int:
        return sum(
            x.nbytes if x.layout == torch.strided else 0 for x in tensors if torch.is_tensor(x)
        )

    made, given = volume(tree_leaves(result)), volume([value.constant for value in inputs])
    return made <= max(4 * _MAX_FOLDED, given) or not about.inflates
