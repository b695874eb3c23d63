"""Walks a graph's nodes, and chooses how each branch and loop is converted."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from jitney.export.graph.corrections import CorrectingBuilder
from jitney.export.graph.value import Value
from jitney.export.script import branches, containers, primitives
from jitney.export.script.calls import Calls
from jitney.export.script.context import Adjustments, Context
from jitney.export.script.loops import Loop
from jitney.export.signals import (
    ConversionFailed,
    Fork,
    ModelRaises,
    PathRefused,
    Unmergeable,
    Unsupported,
)
from jitney.torchscript.syntax import Block, Node, Variable

#: A node to convert, or a function to call. Either may return more steps, which run next.
Step = Node | Callable[[], "list[Step] | None"]

# A loop of fixed length is unrolled if that takes at most this many nodes.
_MAX_UNROLLED = 2000
# The most iterations that are peeled off a loop, for its carried values to reach a stable type and
# rank.
_MAX_PEELED = 2


class Interpreter(Context):
    def __init__(self, g: CorrectingBuilder, adjustments: Adjustments) -> None:
        super().__init__(g, adjustments)
        self.calls = Calls(self)
        self.variables: dict[Variable, Any] = {}
        #: The loop iterations so far, and the limit at which a run is abandoned.
        self.iterations, self.max_iterations = 0, math.inf

    def call(self, op: Any, given: Sequence[Any]) -> Any:
        return self.calls.call(op, given)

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
        """Converts ``steps`` in order, and returns the values of ``outputs``.

        Args:
            last_resort: If the paths of a fork cannot be merged at the end of these steps, the
                graph refuses one path. Without it this raises :class:`Unmergeable`, and the caller
                forks instead.
            any_rank: The outputs' ranks may depend on the path.
        """
        pending = list(reversed(steps))
        while pending:
            if self.depth == 0:
                self.heap.forget()
            step, mark = pending.pop(), self.heap.mark()
            try:
                following = self._run_step(step)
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

    def _run_step(self, step: Step) -> list[Step] | None:
        self.depth += 1
        try:
            if not isinstance(step, Node):
                return step()
            if not self.in_decomposition:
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
            raise ConversionFailed from None
        finally:
            self.depth -= 1

    def _evaluate(self, node: Node, arguments: list[Any]) -> Sequence[Any]:
        handler = primitives.HANDLERS.get(node.kind) or containers.handler(node, arguments)
        if handler is None:
            if node.operator is None:
                raise Unsupported("jitney does not know this construct")
            result = self.call(node.operator, arguments)
        else:
            try:
                result = handler(self, node, *arguments)
            except (IndexError, KeyError) as error:
                raise ModelRaises(f"{node.location()} fails: {error}") from None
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
        if isinstance(condition, Value) and node not in self.adjustments.unmerged:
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
                self.node = self.node if self.in_decomposition else node
        side = self.g.decide(condition)
        self._taken.add((node, side))
        return self._inline(node, node.blocks[not side], [])

    def _iterate(
        self, node: Node, index: int, count: Any, continues: Any, *carried: Any
    ) -> list[Step] | None:
        """Converts the rest of a loop to a ``Loop`` node, or returns the steps of its next
        iteration."""
        g, body = self.g, node.blocks[0]
        if not self.in_decomposition:
            self.node = node
        count, continues = g.known(count), g.known(continues)
        if not isinstance(count, Value) and index >= count:
            continues = False
        if (
            continues is not False
            and index <= _MAX_PEELED
            and self._prefers_loop(node, count, continues)
        ):
            failures, mark = len(self.failures), self.heap.mark()
            try:
                with g.attempt():
                    results = Loop(self, node, index, count, continues, list(carried)).convert()
                    if len(self.failures) > failures:
                        raise ConversionFailed
                self._finish(node, results)
                return None
            except (Unmergeable, PathRefused, ConversionFailed, Unsupported):
                self.heap.undo(mark)
                del self.failures[failures:]
                self.node = self.node if self.in_decomposition else node

        if continues is not False and index > _MAX_PEELED:
            # Unroll for the example's length only, since forking at each iteration would cost too
            # much.
            count = g.static(count)
            continues = index < count and (
                g.follow_example(continues) if isinstance(continues, Value) else True
            )
        elif continues is not False:
            continues = g.decide(continues & (index < count))
        if not continues:
            self._finish(node, carried)
            return None
        self.iterations += 1
        if self.iterations > self.max_iterations:
            raise PathRefused("it runs for too long")
        self.variables.update(zip(body.inputs, [index, *carried], strict=True))

        def again() -> list[Step] | None:
            return self._iterate(node, index + 1, count, *(self.variables[v] for v in body.outputs))

        return [*body.nodes, again]

    def _prefers_loop(self, node: Node, count: Any, continues: Any) -> bool:
        if self.g.dry_run is not None or node in self.adjustments.unmerged:
            return False
        if isinstance(count, Value) or isinstance(continues, Value):
            return True
        return bool(count * sum(1 for _ in node.blocks[0].walk()) > _MAX_UNROLLED)
