"""The builder that lowerings use: shapes, branches, loops, and checks that refuse inputs."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from jitney._native import native
from jitney.export.graph import sizes
from jitney.export.graph.arithmetic import Arithmetic
from jitney.export.graph.dtypes import dtype_of, to_onnx
from jitney.export.graph.nodes import Scope
from jitney.export.graph.value import Int, Value
from jitney.export.signals import Fork, ModelRaises, PathRefused

#: The most forks in one conversion. Each fork converts the rest of the model twice.
MAX_FORKS = 16


@dataclass(frozen=True)
class Refusal:
    reason: str
    #: Whether the refusal is permanent: using a refused input as a sample run would not remove it.
    final: bool
    #: The loops around the refusing node, outermost first.
    loops: tuple[Any, ...]


class Builder(Arithmetic):
    def __init__(self, opset: int, target: str = "standard", prefix: str = "") -> None:
        super().__init__(opset, prefix)
        #: ``onnxruntime`` allows that runtime's own operators.
        self.target = target
        #: The result of the operator that is being lowered, in the first sample run.
        self.result: Any = None
        #: Describes the current operator and its source line, for messages.
        self.location: Callable[[], str] = lambda: "the model"
        #: Set inside a branch that no sample run takes. Its samples come from inputs that never
        #: reach it.
        self.speculative = False
        self.loops: tuple[Any, ...] = ()
        self.refusals: dict[str, Refusal] = {}
        self.forks_left = MAX_FORKS

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the first result of the operator that is being lowered."""
        return dtype_of(self.result[0] if isinstance(self.result, list | tuple) else self.result)

    def require(
        self, condition: Any, reason: str, original_fails: bool = True, final: bool = False
    ) -> Int:
        """Makes the graph fail with ``reason`` unless a scalar condition holds.

        Returns the check, whose value is 1. Pass it to :meth:`after` if a node must not run on
        refused inputs.

        Args:
            original_fails: The original model fails on the same inputs.
            final: As in :class:`Refusal`.
        """
        # Reuse an earlier check of this condition. A failed attempt removes its facts, so its
        # checks are never reused.
        if isinstance(condition, Value) and self.scope.facts.get(condition.name):
            earlier: Int = self.scope.cache.get(("check", condition.name), 1)
            return earlier
        condition = self.known(condition)
        if not isinstance(condition, Value):
            if condition:
                return 1
            raise (ModelRaises if original_fails else PathRefused)(reason)
        return self._add_check(condition, reason, final, "")

    def forbid(self, faults: Value, reason: str) -> Int:
        """As :meth:`require`, for the condition that no element of ``faults`` is true."""
        if not isinstance(known := self.known(faults), Value):
            return self.require(not known, reason)
        count = self.op("ReduceSum", self.cast(faults, torch.int64), keepdims=0)
        clean = self.op("Equal", count, 0)
        if self.known(clean) is True:
            return self.require(clean, reason)
        return self._add_check(clean, reason, True, native.PER_ELEMENT_SUFFIX)

    def _refuse_rounding(self, value: Value, dtype: torch.dtype) -> None:
        if value.dtype.is_floating_point and dtype in (torch.int32, torch.int64):
            limit = 2 / torch.finfo(value.dtype).eps
            reason = (
                f"{self.location()} is computed in floats, and needs integers below {limit:.0f}"
            )
            self.forbid(self.op("GreaterOrEqual", self.op("Abs", value), limit), reason)

    def _add_check(self, condition: Value, reason: str, final: bool, suffix: str) -> Value:
        # The check reshapes one element to 1 x 1 or, to refuse, to 2 x 2. Every runtime fails on
        # that, whereas many return zeros for an index out of range. The shape has two computed
        # sizes because an optimiser could replace a single one with -1.
        holds = self.cast(condition, torch.int64)
        reshaped = self.variable(torch.int64, (None, None))
        node = self.append("Reshape", [holds, self.vector([2 - holds] * 2)], [reshaped], {})
        reason = " ".join(reason.split())
        node.name = f"{native.REFUSAL_PREFIX}{reason} #{len(self.refusals)}{suffix}"
        self.refusals[node.name] = Refusal(reason, final, self.loops)
        check = self.scope.cache["check", condition.name] = self.op(
            "ReduceMin", reshaped, keepdims=0
        )
        self.scope.checks.append(check)
        self.assume(condition, True)
        return check

    def after(self, check: Int, x: Value) -> Value:
        """Returns ``x`` with a dependency on a check from :meth:`require`, so that its users run
        later."""
        if not isinstance(check, Value):
            return x
        if x.shape is not None and x.rank < 2:
            # OpenVINO removes a Reshape to one dimension, and with it a check that nothing else
            # uses.
            same = self.op("Gather", self.unsqueeze(x, 0), check - 1)
        else:
            same = self.op("Reshape", x, self.op("Shape", x) * check, allowzero=1)
        return replace(same, shape=x.shape)

    def checked_output(self, x: Value) -> Value:
        """Returns ``x`` with a dependency on every check in this scope.

        OpenVINO does not validate a node again when it gets the same sizes as in a call that
        failed. The check is then 0, which makes this output obviously invalid: empty or, for a
        scalar, NaN, the lowest integer or false.
        """
        passed = self.passed()
        if x.shape is None:
            return self.after(passed, x)
        if x.rank:
            return self.with_shape_of(
                self.slice(x, 0, 0, passed * self.op("Gather", self.op("Shape", x), 0)), x
            )
        if x.dtype == torch.bool:
            return x & self.equal(passed, 1)
        invalid = math.nan if x.dtype.is_floating_point else torch.iinfo(x.dtype).min
        return self.op("Where", self.equal(passed, 1), x, invalid)

    def index_within(self, index: Int, size: Int, from_end: bool = False) -> Value:
        """Returns ``index`` as int64, and makes the graph refuse any element outside
        ``range(size)``.

        Args:
            from_end: Negative indices are allowed, and count from the end.
        """
        index, reason = (
            self.cast(index, torch.int64),
            f"{self.location()}: an index is out of range",
        )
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
        """Returns a condition as a Python bool. If sample runs take both cases, the conversion
        forks to cover both. Otherwise the graph refuses the other case."""
        condition = self.known(condition)
        if not isinstance(condition, Value):
            return bool(condition)
        sides = {bool(condition.sample(run_id)) for run_id in self.sample_runs}
        if len(sides) == 2 and self.forks_left and not self.speculative:
            raise Fork(condition)
        return self.follow_example(condition)

    def follow_example(self, condition: Value) -> bool:
        """As :meth:`decide`, but the other case is always refused."""
        side = bool(condition.sample(self.sample_runs[0]))
        self.sample_runs = [
            run_id for run_id in self.sample_runs if bool(condition.sample(run_id)) == side
        ]
        reason = f"these inputs take a path that was not exported, at {self.location()}"
        self.require(condition if side else self.negate(condition), reason, original_fails=False)
        self.assume(condition, side)
        return side

    def one_of(self, value: Any, options: Sequence[int]) -> Any:
        """As :meth:`static`, but forks for each of the ``options`` that some sample run takes."""
        value = self.known(value)
        for option in options if isinstance(value, Value) else ():
            if any(value.sample(run_id) == option for run_id in self.sample_runs) and self.decide(
                self.equal(value, option)
            ):
                return option
        return self.static(value)

    def static(self, value: Any) -> Any:
        """Fixes a number, or a list of numbers, at its sample, which it returns. The graph refuses
        all other values."""
        if isinstance(value, list | tuple):
            return type(value)(map(self.static, value))
        value = self.known(value)
        if not isinstance(value, Value):
            return value
        if value.dtype == torch.bool:
            return self.decide(value)
        samples = {run_id: value.sample(run_id) for run_id in self.sample_runs}
        number = samples[self.sample_runs[0]]
        number = number.item() if isinstance(number, torch.Tensor) else number
        self.sample_runs = [run_id for run_id in self.sample_runs if samples[run_id] == number]
        reason = f"{self.location()} was exported for one value of a size or number, {number}"
        self.require(self.equal(value, number), reason, original_fails=False, final=True)
        self.scope.facts[value.name] = number
        return number

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Undoes the checks and facts that the block added, if the block raises."""
        scope, sample_runs = self.scope, self.sample_runs
        checks, facts = len(scope.checks), dict(scope.facts.maps[0])
        try:
            yield
        except Exception:
            del scope.checks[checks:]
            scope.facts.maps[0].clear()
            scope.facts.update(facts)
            self.sample_runs = sample_runs
            raise

    def adopt(self, scope: Scope) -> None:
        """Moves a branch's nodes into the current scope, once the other branch is known to be
        refused."""
        self.scope.nodes += scope.nodes
        self.scope.checks += scope.checks
        self.scope.cache.update(scope.cache.maps[0])
        self.scope.facts.update(scope.facts.maps[0])

    def passed(self) -> Value:
        """Returns a value that is 1, and depends on every check in this scope."""
        checks = self.scope.checks
        return self.op("Min", *checks) if len(checks) > 1 else (checks or [self.constant(1)])[0]

    def branch(self, condition: Value, then: Scope, otherwise: Scope) -> list[Value]:
        """Adds an ``If`` node, and returns the outputs of whichever scope runs."""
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
        """Selects ``a`` where the condition holds, else ``b``. ONNX Runtime's Where takes no
        bools."""
        if a.dtype == torch.bool:
            return (condition & a) | (~condition & b)
        return self.op("Where", condition, a, b)

    def begin_loop(self) -> tuple[Scope, Value]:
        """Returns a scope for a loop's body, and the iteration number."""
        body = self.scope.child()
        body.inputs = [self.variable(torch.int64, ()), self.variable(torch.bool, ())]
        body.inputs[0].entries = (sizes.fresh(),)
        return body, body.inputs[0]

    def end_loop(
        self, body: Scope, count: Any, condition: Any, initial: list[Value], outputs: list[Value]
    ) -> None:
        """Adds the ``Loop`` node. The body's outputs are the condition to continue, the next value
        of each of ``initial``, and then any values to stack."""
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
        """Adds a loop that runs ``step(i, *state)`` ``count`` times.

        ``step`` returns the next state, with the same shapes, followed by any values to stack. The
        result is the final state, followed by the stacks.
        """
        body, iteration = self.begin_loop()
        body.inputs += [self.variable(x.dtype, x.shape, x.sequence) for x in state]
        mark = sizes.serial()
        with self.within(body):
            body.outputs = [self.constant(True), *step(iteration, *body.inputs[2:])]
        outputs = [self.variable(x.dtype, x.shape, x.sequence) for x in state] + [
            self.variable(
                value.dtype, (self.dim(count), *sizes.forget_sizes_after(mark, value.dims))
            )
            for value in body.outputs[1 + len(state) :]
        ]
        self.end_loop(body, count, True, list(state), outputs)
        return outputs

    def reshape(self, x: Value, shape: Sequence[Int]) -> Value:
        """As ``torch.reshape``: one size may be -1."""
        shape = [self.known(size) for size in shape]
        dims = [-1 if isinstance(size, int) and size < 0 else self.dim(size) for size in shape]
        if x.constant is not None and not any(isinstance(size, Value) for size in shape):
            return self.constant(x.constant.reshape(self.static(shape)))
        if tuple(dims) == x.shape:
            return x
        # Runtimes fuse better when the shape is constant, so use ONNX's 0, which copies the input's
        # size.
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
        """Makes an ONNX sequence. ``shape`` must describe every member."""
        result = self.variable(dtype, shape, sequence=True)
        if tensors:
            self.append("SequenceConstruct", tensors, [result], {})
        else:
            self.append("SequenceEmpty", [], [result], {"dtype": to_onnx(dtype)})
        return result

    def gather_sequence(self, source: Value, order: Value, onto: Value | None = None) -> Value:
        """Returns the members of ``source`` at the indices in ``order``, appended to ``onto``."""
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

    def with_shape_of(self, x: Value, other: Value) -> Value:
        """Declares that ``x`` has the shape of ``other``. Adds no node and no check."""
        return x if x.constant is not None else replace(x, shape=other.shape)

    def with_size(self, x: Value, axis: int, size: Int) -> Value:
        """Declares the size of ``x`` on ``axis``. Adds no node and no check."""
        dims = list(x.dims)
        if (dim := self.dim(size)) is not None:
            dims[axis] = dim
        return replace(x, shape=tuple(dims))


def _common_shape(a: Value, b: Value) -> tuple[sizes.Dim, ...] | None:
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return None
    return sizes.common(a.shape, b.shape)
