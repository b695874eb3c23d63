"""What a lowering builds with: nodes, shapes, branches, loops, and checks that refuse inputs."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from jitney.export.graph import sizes
from jitney.export.graph.arithmetic import Arithmetic
from jitney.export.graph.dtypes import dtype_of, to_onnx
from jitney.export.graph.nodes import Scope
from jitney.export.graph.value import Int, Value
from jitney.export.signals import Fork, Raised, Stop
from jitney.model.backends.onnx import PER_ELEMENT, REFUSAL

#: Each fork converts the rest of the model twice.
MAX_FORKS = 16


@dataclass(frozen=True)
class Refusal:
    reason: str
    #: Whether following such inputs would not help: a number had to be fixed.
    final: bool
    #: The loops around it, outermost first.
    loops: tuple[Any, ...]


class Builder(Arithmetic):
    def __init__(self, opset: int, target: str = "standard", prefix: str = "") -> None:
        super().__init__(opset, prefix)
        #: ``onnxruntime`` allows that runtime's own operators.
        self.target = target
        #: What the operator that is being lowered gave on the example.
        self.result: Any = None
        #: Says where in the model the conversion is.
        self.place: Callable[[], str] = lambda: "the model"
        #: Set in a branch that no world takes, whose samples are therefore only plausible.
        self.speculative = False
        self.loops: tuple[Any, ...] = ()
        self.refusals: dict[str, Refusal] = {}
        self.forks_left = MAX_FORKS

    @property
    def dtype(self) -> torch.dtype:
        """Of the first result of the operator that is being lowered."""
        return dtype_of(self.result[0] if isinstance(self.result, list | tuple) else self.result)

    def require(
        self, condition: Any, reason: str, faithful: bool = True, final: bool = False
    ) -> Int:
        """Makes the graph fail with ``reason`` unless a condition of rank 0 holds.

        The result is 1. Pass it to :meth:`after` if a node must not run on refused inputs.

        Args:
            faithful: The original fails on the same inputs.
            final: As in :class:`Refusal`.
        """
        # A check that a failed attempt added has left no fact behind, and does not count.
        if isinstance(condition, Value) and self.scope.facts.get(condition.name):
            earlier: Int = self.scope.made.get(("check", condition.name), 1)
            return earlier
        condition = self.known(condition)
        if not isinstance(condition, Value):
            if condition:
                return 1
            raise (Raised if faithful else Stop)(reason)
        return self._add_check(condition, reason, final, "")

    def forbid(self, faults: Value, reason: str) -> Int:
        """As :meth:`require`, for the condition that no element of ``faults`` is true."""
        if not isinstance(known := self.known(faults), Value):
            return self.require(not known, reason)
        count = self.op("ReduceSum", self.cast(faults, torch.int64), keepdims=0)
        clean = self.op("Equal", count, 0)
        if self.known(clean) is True:
            return self.require(clean, reason)
        return self._add_check(clean, reason, True, PER_ELEMENT)

    def _add_check(self, condition: Value, reason: str, final: bool, suffix: str) -> Value:
        # No runtime can reshape one element into 2 x 2, whereas many answer an index that is out
        # of range with zeros. With only one size to compute, an optimiser could replace it by -1.
        holds = self.cast(condition, torch.int64)
        reshaped = self.variable(torch.int64, (None, None))
        node = self.append("Reshape", [holds, self.vector([2 - holds] * 2)], [reshaped], {})
        reason = " ".join(reason.split())
        node.name = f"{REFUSAL}{reason} #{len(self.refusals)}{suffix}"
        self.refusals[node.name] = Refusal(reason, final, self.loops)
        check = self.scope.made["check", condition.name] = self.op(
            "ReduceMin", reshaped, keepdims=0
        )
        self.scope.checks.append(check)
        self.assume(condition, True)
        return check

    def after(self, check: Int, x: Value) -> Value:
        """``x``, which becomes available only once a check from :meth:`require` has passed."""
        if not isinstance(check, Value):
            return x
        if x.shape is not None and x.rank < 2:
            # OpenVINO drops a Reshape to one dimension, and then the check that only it needs.
            same = self.op("Gather", self.unsqueeze(x, 0), check - 1)
        else:
            same = self.op("Reshape", x, self.op("Shape", x) * check, allowzero=1)
        return replace(same, shape=x.shape)

    def checked_output(self, x: Value) -> Value:
        """``x``, once every check of this scope has passed.

        OpenVINO skips a node's test when it gets the same sizes as on a call that failed. The check
        is 0 then, and this is plainly invalid: empty, or for a number NaN or the least integer.
        """
        passed = self.passed()
        if x.shape is None:
            return self.after(passed, x)
        if x.rank:
            return self.like(
                self.slice(x, 0, 0, passed * self.op("Gather", self.op("Shape", x), 0)), x
            )
        if x.dtype == torch.bool:
            return x & self.equal(passed, 1)
        invalid = math.nan if x.dtype.is_floating_point else torch.iinfo(x.dtype).min
        return self.op("Where", self.equal(passed, 1), x, invalid)

    def index_within(self, index: Int, size: Int, from_end: bool = False) -> Value:
        """``index`` as int64. The graph refuses an element that is not a position among ``size``.

        Args:
            from_end: Negative indices are allowed, and count from the end.
        """
        index, reason = self.cast(index, torch.int64), f"{self.place()}: an index is out of range"
        if index.constant is not None:
            if not index.constant.numel():
                return index
            least, most = int(index.constant.min()), int(index.constant.max())
            self.require(from_end or least >= 0, reason)
            self.require(size > max(most, -least - 1), reason)
            return index
        below = self.op("Less", index, 0 - size if from_end else 0)
        faults = below | self.op("LessOrEqual", self.cast(size, torch.int64), index)
        return self.after(self.forbid(faults, reason), index)

    def decide(self, condition: Any) -> bool:
        """A condition as a Python bool. The graph covers the other case too if some run of the
        original takes it, and otherwise refuses it."""
        condition = self.known(condition)
        if not isinstance(condition, Value):
            return bool(condition)
        sides = {bool(condition.sample(world)) for world in self.worlds}
        if len(sides) == 2 and self.forks_left and not self.speculative:
            raise Fork(condition)
        return self.follow_example(condition)

    def follow_example(self, condition: Value) -> bool:
        """As :meth:`decide`, but the other case is always refused."""
        side = bool(condition.sample(self.worlds[0]))
        self.worlds = [world for world in self.worlds if bool(condition.sample(world)) == side]
        reason = f"these inputs take a path that was not exported, at {self.place()}"
        self.require(condition if side else self.negate(condition), reason, faithful=False)
        self.assume(condition, side)
        return side

    def one_of(self, value: Any, options: Sequence[int]) -> Any:
        """As :meth:`static`, for a number with few values, each of which may get a path."""
        value = self.known(value)
        for option in options if isinstance(value, Value) else ():
            if any(value.sample(w) == option for w in self.worlds) and self.decide(
                self.equal(value, option)
            ):
                return option
        return self.static(value)

    def static(self, value: Any) -> Any:
        """A number, or a list of them, as Python has it. The graph refuses all other values."""
        if isinstance(value, list | tuple):
            return type(value)(map(self.static, value))
        value = self.known(value)
        if not isinstance(value, Value):
            return value
        if value.dtype == torch.bool:
            return self.decide(value)
        samples = {world: value.sample(world) for world in self.worlds}
        number = samples[self.worlds[0]]
        number = number.item() if isinstance(number, torch.Tensor) else number
        self.worlds = [world for world in self.worlds if samples[world] == number]
        reason = f"{self.place()} was exported for one value of a size or number, {number}"
        self.require(self.equal(value, number), reason, faithful=False, final=True)
        self.scope.facts[value.name] = number
        return number

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """If the block fails, what it added refuses nothing."""
        scope, worlds = self.scope, self.worlds
        checks, facts = len(scope.checks), dict(scope.facts.maps[0])
        try:
            yield
        except Exception:
            del scope.checks[checks:]
            scope.facts.maps[0].clear()
            scope.facts.update(facts)
            self.worlds = worlds
            raise

    def adopt(self, scope: Scope) -> None:
        """Takes over the nodes of a branch that turned out to be the only one."""
        self.scope.nodes += scope.nodes
        self.scope.checks += scope.checks
        self.scope.made.update(scope.made.maps[0])
        self.scope.facts.update(scope.facts.maps[0])

    def passed(self) -> Value:
        """1, once every check of this scope has run."""
        checks = self.scope.checks
        return self.op("Min", *checks) if len(checks) > 1 else (checks or [self.constant(1)])[0]

    def branch(self, condition: Value, then: Scope, otherwise: Scope) -> list[Value]:
        """The outputs of one scope or the other."""
        results: list[Value | None] = []
        inner = [{name for node in s.nodes for name in node.outputs} for s in (then, otherwise)]
        pairs = list(zip(then.outputs, otherwise.outputs, strict=True))
        for a, b in pairs:
            plain = a.name not in inner[0] and b.name not in inner[1] and a.shape == b.shape == ()
            results.append(self.choose(condition, a, b) if plain and not a.sequence else None)
        pairs = [pair for pair, result in zip(pairs, results, strict=True) if result is None]
        checked = bool(then.checks or otherwise.checks)
        for side, scope in enumerate((then, otherwise)):
            with self.within(scope):
                scope.outputs = [pair[side] for pair in pairs] + [self.passed()] * checked
        outputs = [
            self.variable(a.dtype, _common_shape(a, b), a.sequence)
            for a, b in zip(then.outputs, otherwise.outputs, strict=True)
        ]
        if outputs:
            self.append("If", [condition], outputs, {"then_branch": then, "else_branch": otherwise})
        if checked:
            self.scope.checks.append(outputs.pop())
        return [outputs.pop(0) if result is None else result for result in results]

    def choose(self, condition: Value, a: Value, b: Value) -> Value:
        """``a`` where the condition holds, else ``b``. ONNX Runtime's Where takes no bools."""
        if a.dtype == torch.bool:
            return (condition & a) | (~condition & b)
        return self.op("Where", condition, a, b)

    def begin_loop(self) -> tuple[Scope, Value]:
        """A scope for a loop's body, and the number of its iteration."""
        body = self.scope.child()
        body.inputs = [self.variable(torch.int64, ()), self.variable(torch.bool, ())]
        body.inputs[0].entries = (sizes.fresh(),)
        return body, body.inputs[0]

    def end_loop(
        self, body: Scope, count: Any, condition: Any, initial: list[Value], outputs: list[Value]
    ) -> None:
        """Adds the loop. The body's outputs are whether to go on, one for each of ``initial``,
        and then any to be stacked."""
        outputs = list(outputs)
        if body.checks:
            at = len(initial)
            initial = [*initial, self.constant(1)]
            body.inputs.append(self.variable(torch.int64, ()))
            with self.within(body):
                body.outputs.insert(at + 1, self.passed())
            outputs.insert(at, self.variable(torch.int64, ()))
            self.scope.checks.append(outputs[at])
        bounds = [self.cast(count, torch.int64), self.cast(condition, torch.bool)]
        if outputs:
            self.append("Loop", bounds + initial, outputs, {"body": body})

    def loop(
        self, count: Int, state: Sequence[Value], step: Callable[..., Sequence[Value]]
    ) -> list[Value]:
        """Runs ``step(i, *state)`` ``count`` times. It gives the next state, whose shapes stay,
        and then any values to stack. The result is the last state and the stacks."""
        body, iteration = self.begin_loop()
        body.inputs += [self.variable(x.dtype, x.shape, x.sequence) for x in state]
        mark = sizes.serial()
        with self.within(body):
            body.outputs = [self.constant(True), *step(iteration, *body.inputs[2:])]
        outputs = [self.variable(x.dtype, x.shape, x.sequence) for x in state] + [
            self.variable(value.dtype, (self.dim(count), *sizes.older_than(mark, value.dims)))
            for value in body.outputs[1 + len(state) :]
        ]
        self.end_loop(body, count, True, list(state), outputs)
        return outputs

    def reshape(self, x: Value, shape: Sequence[Int]) -> Value:
        """As torch's: one size may be -1."""
        shape = [self.known(size) for size in shape]
        dims = [-1 if isinstance(size, int) and size < 0 else self.dim(size) for size in shape]
        if x.constant is not None and not any(isinstance(size, Value) for size in shape):
            return self.constant(x.constant.reshape(self.static(shape)))
        if tuple(dims) == x.shape:
            return x
        # A constant shape lets runtimes fuse. In it, 0 stands for the input's size on that axis.
        copied = [
            0 if isinstance(size, Value) and (x.shape or ())[axis : axis + 1] == (dim,) else size
            for axis, (size, dim) in enumerate(zip(shape, dims, strict=True))
        ]
        if 0 in dims or any(isinstance(size, Value) for size in copied):
            return self.op("Reshape", x, shape, allowzero=1)
        return self.op("Reshape", x, copied)

    def expand(self, x: Value, shape: Sequence[Int]) -> Value:
        """Broadcasts ``x`` and ``shape`` together."""
        own = (None,) * (len(shape) - x.rank) + x.dims[max(x.rank - len(shape), 0) :]
        wanted = [
            1 if dim is not None and dim == self.dim(size) else size
            for size, dim in zip(shape, own, strict=True)
        ]
        if len(shape) <= x.rank and all(self.dim(size) == 1 for size in wanted):
            return x
        return self.op("Expand", x, wanted)

    def full(self, shape: Sequence[Int], value: Any, dtype: torch.dtype) -> Value:
        return self.expand(self.cast(value, dtype), shape)

    def arange(self, count: Int) -> Value:
        return self.op("Range", 0, self.cast(count, torch.int64), 1)

    def sequence(
        self, tensors: Sequence[Value], dtype: torch.dtype, shape: Sequence[sizes.Dim]
    ) -> Value:
        """``shape`` must hold of every member."""
        result = self.variable(dtype, shape, sequence=True)
        if tensors:
            self.append("SequenceConstruct", tensors, [result], {})
        else:
            self.append("SequenceEmpty", [], [result], {"dtype": to_onnx(dtype)})
        return result

    def gather_sequence(self, source: Value, order: Value, onto: Value | None = None) -> Value:
        """The members of ``source`` at some indices, after those of ``onto``."""
        shape = source.dims if onto is None else sizes.common(source.dims, onto.dims)
        start = (
            self.sequence([], source.dtype, shape) if onto is None else replace(onto, shape=shape)
        )

        def step(index: Value, so_far: Value) -> list[Value]:
            member = self.op("SequenceAt", source, self.op("Gather", order, index))
            return [self.op("SequenceInsert", so_far, member)]

        return self.loop(self.size(order, 0), [start], step)[0]

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        order = [axis % x.rank for axis in order]
        return x if order == sorted(order) else self.op("Transpose", x, perm=order)

    def move(self, x: Value, source: int, target: int) -> Value:
        order = list(range(x.rank))
        order.insert(target % x.rank, order.pop(source))
        return self.permute(x, order)

    def unsqueeze(self, x: Value, *axes: int) -> Value:
        return self.op("Unsqueeze", x, list(axes)) if axes else x

    def slice(self, x: Value, axis: int, start: Int, end: Int, step: Int = 1) -> Value:
        steps = None if self.dim(step) == 1 else [step]
        return self.op("Slice", x, [start], [end], [axis], steps)

    def like(self, x: Value, other: Value) -> Value:
        """``x``, which the caller knows to have the shape of ``other``."""
        return x if x.constant is not None else replace(x, shape=other.shape)

    def proven(self, x: Value, axis: int, size: Int) -> Value:
        """``x``, whose size on ``axis`` the caller knows."""
        dims = list(x.dims)
        if (dim := self.dim(size)) is not None:
            dims[axis] = dim
        return replace(x, shape=tuple(dims))


def _common_shape(a: Value, b: Value) -> tuple[sizes.Dim, ...] | None:
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return None
    return sizes.common(a.shape, b.shape)
