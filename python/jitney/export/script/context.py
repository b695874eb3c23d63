"""The state of one conversion, which the interpreter shares with the modules that it calls."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from jitney.export.graph.corrections import CorrectingBuilder
from jitney.export.graph.value import SampleRun, sample_of, values_in
from jitney.export.script.heap import Heap
from jitney.export.script.loading import Loader
from jitney.export.signals import ModelRaises, PathRefused, Unsupported
from jitney.torchscript import syntax
from jitney.torchscript.syntax import Block, Node


@dataclass
class Adjustments:
    """Changes to the conversion that earlier attempts have shown to be needed."""

    #: Branches and loops whose paths must not be merged.
    unmerged: set[Node] = field(default_factory=set)
    #: Whether each operator is tested in ONNX Runtime as it is lowered.
    check_operators: bool = False
    #: As in :class:`CorrectingBuilder`.
    precise_gates: bool = False
    #: Whether inputs that hold a NaN are refused, because some operator would not propagate it.
    refuse_nan: bool = False
    #: Sets of free dimensions that must not all be 1, because the original's strides change then.
    refuse_ones: set[frozenset[str]] = field(default_factory=set)


@dataclass(frozen=True)
class Failure:
    node: Node
    reason: str


class Context(ABC):
    def __init__(self, g: CorrectingBuilder, adjustments: Adjustments) -> None:
        self.g = g
        self.adjustments = adjustments
        g.precise_gates = adjustments.precise_gates
        self.heap = Heap(g)
        self.loader = Loader(g)
        self.heap.to_heap = self.loader.to_heap
        self.failures: list[Failure] = []
        #: The model's branches that became ``If`` nodes.
        self.branches: set[Node] = set()
        #: The number of steps in progress whose writes to the heap may still be undone.
        self.depth = 0
        #: The model's current node. It does not change while a decomposition of that node runs.
        self.node: Node | None = None
        self.in_decomposition = False
        self._taken: set[tuple[Node, bool]] = set()
        g.location = lambda: self.node.location() if self.node else "the model's result"

    @contextmanager
    def recording(self) -> Iterator[set[tuple[Node, bool]]]:
        """Yields a set that collects the sides of branches taken inside the ``with`` block."""
        outer, self._taken = self._taken, set()
        try:
            yield self._taken
        finally:
            self._taken = outer | self._taken

    def fail(self, reason: str) -> None:
        """Records that the current node cannot be converted. Raises instead where another route, or
        a refusal, can take over."""
        if self.in_decomposition:
            raise Unsupported(reason)
        if self.g.speculative or self.node is None:
            raise PathRefused(f"{self.g.location()} could not be exported: {reason}")
        self.failures.append(Failure(self.node, reason))

    @abstractmethod
    def run_block(
        self, block: Block, arguments: Sequence[Any], last_resort: bool = False
    ) -> list[Any]:
        """Converts a block, and returns its outputs. See ``Interpreter.run``."""

    @abstractmethod
    def call(self, op: Any, given: Sequence[Any]) -> Any:
        """Converts a call of an operator. Its arguments and its result are heap values."""

    def call_scripted(self, function: Callable[..., Any], arguments: Sequence[Any]) -> list[Any]:
        """Scripts a function, and converts it as if it were part of the model."""
        block = _scripted(function)
        with self.decomposing():
            return self.run_block(block, arguments[: len(block.inputs)], last_resort=True)

    @contextmanager
    def decomposing(self) -> Iterator[None]:
        outer, self.in_decomposition = self.in_decomposition, True
        try:
            yield
        finally:
            self.in_decomposition = outer

    def sample(self, run: Callable[..., Any], arguments: Sequence[Any]) -> dict[SampleRun, Any]:
        """Calls ``run`` on the arguments' samples in each sample run. Drops the runs in which it
        fails."""
        g, results, problem = self.g, {}, ""
        for run_id in g.sample_runs:
            try:
                results[run_id] = run(*sample_of(list(arguments), run_id))
            except Unsupported:
                raise
            except Exception as error:
                problem = next(iter(str(error).splitlines()), "")
        if not results:
            certain = all(value.constant is not None for value in values_in(arguments))
            raise (ModelRaises if certain else PathRefused)(f"{g.location()} fails: {problem}")
        g.sample_runs = list(results)
        return results


@functools.cache
def _scripted(function: Callable[..., Any]) -> syntax.Block:
    return syntax.parse(torch.jit.script(function).graph)
