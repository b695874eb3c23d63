"""Walks a graph's nodes, and chooses how each branch and loop is converted."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from jitney.export.graph.builder import Builder
from jitney.export.graph.value import Value
from jitney.export.script import branches, containers, primitives
from jitney.export.script.calls import Calls
from jitney.export.script.heap import Heap
from jitney.export.script.loops import Loop
from jitney.export.script.saved import Saved
from jitney.export.script.syntax import Block, Node, Variable
from jitney.export.signals import Fork, Raised, Stop, Unmergeable, Unsupported

#: A node, or some other work. Either may give steps that come next.
Step = Node | Callable[[], "list[Step] | None"]

# A loop of fixed length is written out if that takes no more nodes than this.
_MAX_UNROLLED = 2000
# Iterations that are taken out of a loop, for what it carries to settle in kind and rank.
_MAX_PEELED = 2


@dataclass
class Advice:
    """What earlier attempts have taught."""

    #: Branches and loops whose paths must stay apart.
    apart: set[Node] = field(default_factory=set)
    #: Whether each operator is tried in ONNX Runtime as it is lowered.
    audit: bool = False
    #: As in :class:`Builder`.
    precise_gates: bool = False
    #: Whether inputs that hold a NaN are refused, since some operator would lose it.
    refuse_nan: bool = False
    #: Sets of free dimensions that must not all be 1, since the original's layout changes then.
    refuse_ones: set[frozenset[str]] = field(default_factory=set)


@dataclass(frozen=True)
class Failure:
    node: Node
    reason: str


class Failed(Exception):
    """The conversion cannot go on. The interpreter has the failures."""


class Interpreter:
    def __init__(self, g: Builder, advice: Advice) -> None:
        self.g = g
        self.advice = advice
        g.precise_gates = advice.precise_gates
        self.heap = Heap(g)
        self.saved = Saved(g)
        self.calls = Calls(self)
        self.heap.lift = self.saved.lift
        self.variables: dict[Variable, Any] = {}
        self.failures: list[Failure] = []
        #: Those that became ``If`` nodes.
        self.branches: set[Node] = set()
        #: How many steps are under way that may be undone.
        self.depth = 0
        #: The model's own node, also while a recipe's nodes run in its place.
        self.node: Node | None = None
        self.in_recipe = False
        #: Iterations of loops so far, and how many end the run.
        self.iterations, self.max_iterations = 0, math.inf
        self._taken: set[tuple[Node, bool]] = set()
        g.place = lambda: self.node.place() if self.node else "the model's result"

    @contextmanager
    def recording(self) -> Iterator[set[tuple[Node, bool]]]:
        """Yields the sides of branches that the block takes."""
        outer, self._taken = self._taken, set()
        try:
            yield self._taken
        finally:
            self._taken = outer | self._taken

    def fail(self, reason: str) -> None:
        """Notes that the current node cannot be converted."""
        if self.in_recipe:
            raise Unsupported(reason)
        if self.g.speculative or self.node is None:
            raise Stop(f"{self.g.place()} could not be exported: {reason}")
        self.failures.append(Failure(self.node, reason))

    def run_block(
        self, block: Block, arguments: Sequence[Any], last_resort: bool = False
    ) -> list[Any]:
        self.variables.update(zip(block.inputs, arguments, strict=True))
        return self.run(block.nodes, block.outputs, last_resort)

    def run(
        self,
        steps: Sequence[Step],
        outputs: list[Variable],
        last_resort: bool = False,
        any_rank: bool = False,
    ) -> list[Any]:
        """Args:
        last_resort: If the paths of a fork do not meet again here, one of them is refused.
            Otherwise this raises :class:`Unmergeable`, and the caller forks instead.
        any_rank: The outputs' ranks may depend on the path.
        """
        pending = list(reversed(steps))
        while pending:
            if self.depth == 0:
                self.heap.forget()
            step, mark = pending.pop(), self.heap.mark()
            try:
                following = self._perform(step)
            except Fork as fork:
                self.heap.undo(mark)
                following = [step]
                try:
                    rest = [step, *reversed(pending)]
                    return self._fork(fork.condition, rest, outputs, last_resort, any_rank)
                except Unmergeable:
                    if not last_resort:
                        raise
                    self.g.follow_example(fork.condition)
            pending += reversed(following or ())
        return [self.variables[variable] for variable in outputs]

    def _fork(
        self, condition: Value, rest: list[Step], outputs: list[Variable], *options: bool
    ) -> list[Any]:
        variables, node = self.variables, self.node

        def go_on(_: bool) -> list[Any]:
            self.variables = dict(variables)
            return self.run(rest, outputs, *options)

        self.g.forks_left -= 1
        try:
            return branches.either(self, node, condition, go_on, options[1])
        finally:
            self.variables, self.node = variables, node

    def _perform(self, step: Step) -> list[Step] | None:
        self.depth += 1
        try:
            if not isinstance(step, Node):
                return step()
            if not self.in_recipe:
                self.node = step
            arguments = [self.g.known(self.variables[variable]) for variable in step.inputs]
            if step.kind == "prim::If":
                return self._if(step, arguments[0])
            if step.kind == "prim::Loop":
                return self._iterate(step, 0, *arguments)
            if (callee := primitives.callee(step, arguments)) is not None:
                return self._inline(step, callee, arguments)
            self._finish(step, self._evaluate(step, arguments))
            return None
        except Unsupported as error:
            self.fail(str(error))
            raise Failed from None
        finally:
            self.depth -= 1

    def _evaluate(self, node: Node, arguments: list[Any]) -> Sequence[Any]:
        handler = primitives.HANDLERS.get(node.kind) or containers.handler(node, arguments)
        if handler is None:
            if node.operator is None:
                raise Unsupported("jitney does not know this construct")
            result = self.calls.call(node.operator, arguments)
        else:
            try:
                result = handler(self, node, *arguments)
            except (IndexError, KeyError) as error:
                raise Raised(f"{node.place()} fails: {error}") from None
        several = len(node.outputs) != 1
        return (result if several else [result]) if node.outputs else []

    def _finish(self, node: Node, results: Sequence[Any]) -> None:
        self.variables.update(zip(node.outputs, results, strict=True))
        for variable in node.last_uses:
            self.variables.pop(variable, None)

    def _inline(self, node: Node, block: Block, arguments: Sequence[Any]) -> list[Step]:
        self.variables.update(zip(block.inputs, arguments, strict=True))
        return [
            *block.nodes,
            lambda: self._finish(node, [self.variables[v] for v in block.outputs]),
        ]

    def _if(self, node: Node, condition: Any) -> list[Step] | None:
        if isinstance(condition, Value) and node not in self.advice.apart:
            try:
                with self.g.attempt():
                    results = branches.either(
                        self,
                        node,
                        condition,
                        lambda side: self.run_block(node.blocks[not side], []),
                    )
                self._finish(node, results)
                return None
            except Unmergeable:
                self.node = self.node if self.in_recipe else node
        side = self.g.decide(condition)
        self._taken.add((node, side))
        return self._inline(node, node.blocks[not side], [])

    def _iterate(
        self, node: Node, index: int, count: Any, going: Any, *carried: Any
    ) -> list[Step] | None:
        """Converts the rest of a loop, or gives the steps of its next iteration."""
        g, body = self.g, node.blocks[0]
        if not self.in_recipe:
            self.node = node
        count, going = g.known(count), g.known(going)
        if not isinstance(count, Value) and index >= count:
            going = False
        if going is not False and index <= _MAX_PEELED and self._prefers_loop(node, count, going):
            failures, mark = len(self.failures), self.heap.mark()
            try:
                with g.attempt():
                    results = Loop(self, node, index, count, going, list(carried)).convert()
                    if len(self.failures) > failures:
                        raise Failed
                self._finish(node, results)
                return None
            except (Unmergeable, Stop, Failed, Unsupported):
                self.heap.undo(mark)
                del self.failures[failures:]
                self.node = self.node if self.in_recipe else node

        if going is not False and index > _MAX_PEELED:
            # Written out for the example's length. A fork for each iteration would be too many.
            count = g.static(count)
            going = index < count and (
                g.follow_example(going) if isinstance(going, Value) else True
            )
        elif going is not False:
            going = g.decide(going & (index < count))
        if not going:
            self._finish(node, carried)
            return None
        self.iterations += 1
        if self.iterations > self.max_iterations:
            raise Stop("it runs for too long")
        self.variables.update(zip(body.inputs, [index, *carried], strict=True))

        def again() -> list[Step] | None:
            return self._iterate(node, index + 1, count, *(self.variables[v] for v in body.outputs))

        return [*body.nodes, again]

    def _prefers_loop(self, node: Node, count: Any, going: Any) -> bool:
        if self.g.rehearsal is not None or node in self.advice.apart:
            return False
        if isinstance(count, Value) or isinstance(going, Value):
            return True
        return bool(count * sum(1 for _ in node.blocks[0].walk()) > _MAX_UNROLLED)
