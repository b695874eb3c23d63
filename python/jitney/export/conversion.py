"""Converts one method to an ONNX graph: declares its inputs, interprets it, and names its
outputs."""

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from jitney._native import native
from jitney.errors import ExportError
from jitney.export.graph import sizes
from jitney.export.graph.corrections import CorrectingBuilder
from jitney.export.graph.dtypes import dtype_of
from jitney.export.graph.serializing import Dims, Serializer
from jitney.export.graph.value import SampleRun, Value
from jitney.export.script import containers
from jitney.export.script.context import Adjustments, Failure
from jitney.export.script.heap import Cell, Columns, Dict, List, Tensor
from jitney.export.script.interpreter import Interpreter, Step
from jitney.export.script.primitives import DynamicString
from jitney.export.signals import ConversionFailed, PathRefused, Restart, Unsupported
from jitney.export.source import Source, tuple_json
from jitney.export.state import Layout, LayoutChanged, State
from jitney.model.formats.interface import Interface, literal
from jitney.model.signature import Signature, ValueSpec
from jitney.verify.probes import Values

_NUMBERS = {torch.bool: "bool", torch.int64: "int", torch.float64: "float"}


@dataclass
class Plan:
    source: Source
    opset: int
    target: str
    #: The inputs' shapes, and the name of each output dimension that equals a free input dimension.
    signature: Signature
    #: The inputs that may be left out.
    defaulted: set[str]
    #: The calls that make up each sample run. The last call gives the samples, and any earlier ones
    #: only set the model's state.
    sample_runs: list[Sequence[Values]]
    adjustments: Adjustments = field(default_factory=Adjustments)
    layout: Layout = field(default_factory=Layout)


def convert(plan: Plan) -> "Conversion":
    """Converts the method, starting again whenever an attempt changes the plan. Raises
    :class:`ExportError`."""
    while True:
        conversion = Conversion(plan)
        try:
            conversion.run()
        except LayoutChanged:
            continue
        except Restart as restart:
            if restart.node is not None and restart.node not in plan.adjustments.unmerged:
                plan.adjustments.unmerged.add(restart.node)
                continue
            raise ExportError(
                f"cannot export the model: {conversion.g.location()} {_ALIASED}"
            ) from None
        except (PathRefused, Unsupported) as error:
            if not conversion.vm.failures:
                raise ExportError(f"cannot export the model: {error}") from None
        except ConversionFailed:
            pass
        else:
            if not conversion.vm.failures:
                return conversion
        raise ExportError(_explain(conversion.vm.failures))


_ALIASED = "reads a tensor that an earlier write may or may not have changed; clone() it first"


def _explain(failures: list[Failure]) -> str:
    lines = []
    for (kind, reason), alike in itertools.groupby(
        sorted(failures, key=lambda failure: (failure.node.kind, failure.reason)),
        lambda failure: (failure.node.kind, failure.reason),
    ):
        lines.append(f"  {kind}: {reason}")
        places = dict.fromkeys(f.node.source for f in alike if f.node.source is not None)
        lines += [f"    at {file}:{line}  {text}".rstrip() for file, line, text in list(places)[:3]]
    return "\n".join(
        [
            "cannot export the model:",
            *lines,
            "Rewrite these with other operators, or give them a lowering"
            " (jitney.export.register_lowering,"
            " or --lowerings FILE.py).",
        ]
    )


def _refuse_bfloat16(dtype: torch.dtype, what: str) -> None:
    if dtype == torch.bfloat16:
        raise ExportError(
            f"cannot export the model: {what} is bfloat16, which ONNX Runtime cannot exchange with "
            "Python. Make it float32 with .float(), or trace the model outside torch.autocast"
        )


class Conversion:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.g = CorrectingBuilder(plan.opset, plan.target)
        self.vm = Interpreter(self.g, plan.adjustments)
        self.interface = Interface(plan.source.name, list(plan.source.describe_arguments()))
        self._calls: dict[SampleRun, Sequence[Values]] = {
            (i,): c for i, c in enumerate(plan.sample_runs)
        }
        self._dimensions: dict[Any, str] = {}
        self._shapes: dict[str, Dims] = {}
        self._inputs: list[ValueSpec] = []
        self._results: list[ValueSpec] = []
        self._outputs: dict[str, Value] = {}
        self._defaults: dict[str, torch.Tensor] = {}

    @property
    def signature(self) -> Signature:
        return Signature(tuple(self._inputs), tuple(self._results))

    def run(self) -> None:
        plan, vm, source = self._plan, self.vm, self._plan.source
        self.g.sample_runs = list(self._calls)
        specs = {spec.name: spec for spec in plan.signature.inputs}
        flat = {
            name: self._input(specs.get(name) or ValueSpec(name))
            for name in plan.sample_runs[0][-1]
        }
        lengths = {label: self.g.scope.cache[dim] for dim, label in self._dimensions.items()}
        for labels in sorted(map(sorted, plan.adjustments.refuse_ones)):
            ones = [self.g.equal(lengths[label], 1) for label in labels]
            reason = f"with {' = '.join(labels)} = 1 the model's answer depends on its strides"
            self.g.require(~functools.reduce(operator.and_, ones), reason, False, final=True)
        histories = {run_id: calls[:-1] for run_id, calls in self._calls.items()}
        state = State(vm, source, plan.layout, histories)
        vm.variables.update(zip(source.block.inputs, source.arguments(vm, flat), strict=True))
        steps: list[Step] = [state.begin, *source.block.nodes]
        (result,) = vm.run(steps, source.block.outputs, last_resort=True, any_rank=True)
        if vm.failures:
            return
        vm.node = None
        self.interface.result = self._result(result, source.result_type, None)
        self._outputs |= state.outputs()
        self.interface.state = state.slots
        for slot in state.slots:
            _refuse_bfloat16(self._outputs[slot.output].dtype, f"the attribute '{slot.name}'")
        if not self._outputs:
            raise ExportError(
                "the model returns no tensor or number, so there is nothing to export"
            )

    def serializer(self) -> Serializer:
        for value in self.g.main.inputs:
            self._shapes.setdefault(value.name, self._named(value, value.name, None))
        for name, value in self._outputs.items():
            self._shapes.setdefault(name, self._named(value, name, None))
        return Serializer(self.g, self._outputs, self._shapes, self._defaults)

    def _input(self, spec: ValueSpec) -> Any:
        g, name = self.g, spec.name
        samples = {run_id: calls[-1][name] for run_id, calls in self._calls.items()}
        example, optional = samples[0,], name in self._plan.defaulted
        many = isinstance(example, list)
        if isinstance(example, str) or (many and (not example or isinstance(example[0], str))):
            self.interface.fixed[name] = example
            self._inputs.append(spec)
            return self.vm.loader.to_heap(example)

        dtype = dtype_of(example[0] if many else example)
        if not torch.is_tensor(example):
            kind = f"List[{_NUMBERS[dtype]}]" if many else _NUMBERS[dtype]
            spec = ValueSpec(name, kind, shape=(f"{name}_length",) if many else ())
        known = {label: size for size, label in self._dimensions.items()}
        shape = [
            dim if isinstance(dim, int) else known.setdefault(dim, sizes.fresh())
            for dim in spec.shape or ()
        ]
        _refuse_bfloat16(dtype, f"the input '{name}'")
        try:
            value = g.variable(dtype, shape, name=name).with_samples(samples)
        except Unsupported as error:
            raise ExportError(f"cannot export the input '{name}': {error}") from None
        # Runtimes do not check that dimensions with the same name have the same size, and the graph
        # relies on it.
        for axis, (dim, label) in enumerate(zip(shape, spec.shape or (), strict=True)):
            if dim in self._dimensions:
                own = g.op("Gather", g.op("Shape", value), axis)
                same = g.op("Equal", own, g.scope.cache[dim])
                g.require(
                    same, f"{label} must have the same size in every dimension with that name"
                )
            elif isinstance(label, str):
                self._dimensions[dim] = label
                g.size(replace(value, samples=None), axis)
        if self._plan.adjustments.refuse_nan and dtype.is_floating_point:
            reason = (
                f"'{name}' holds a NaN, for which ONNX Runtime gives this model a different answer"
            )
            g.forbid(g.op("IsNaN", value), reason)
        g.main.inputs.append(value)
        self.interface.inputs[name] = name
        self._inputs.append(
            replace(spec, dtype=str(dtype).removeprefix("torch."), optional=optional)
        )
        if optional:
            self._defaults[name] = torch.as_tensor(example, dtype=dtype)
        if many:
            return List(Columns((value,), False))
        return Tensor(value) if torch.is_tensor(example) else value

    def _result(self, value: Any, kind: Any, name: str | None) -> Any:
        """Adds a graph output for each tensor and number in a result, and returns the template from
        which the runtime rebuilds the result."""
        vm, g = self.vm, self.g
        if kind.kind() == "OptionalType":
            kind = kind.getElementType()
        content = vm.heap.read(value) if isinstance(value, Cell) else value
        label = native.flat_name(name)
        if value is None:
            return None
        if isinstance(value, Tensor):
            return self._output(label, content, "Tensor")
        if isinstance(value, Value | bool | int | float):
            return self._output(label, g.cast(value, dtype_of(value)), _NUMBERS[dtype_of(value)])
        inner = kind.containedTypes() or [kind] * (len(value) if isinstance(value, tuple) else 1)
        if isinstance(value, tuple):
            fields = native.field_names(kind)
            names = [
                native.member_name(name, key, bool(fields)) for key in fields or range(len(value))
            ]
            return tuple_json(kind, list(map(self._result, value, inner, names)))
        if isinstance(value, Dict):
            members = content.items()
            return {
                "dict": [
                    [k, self._result(v, inner[-1], native.member_name(name, k, True))]
                    for k, v in members
                ]
            }
        if isinstance(value, List) and native.is_flat(kind) and inner[0].kind() != "StringType":
            dtype = next(key for key, word in _NUMBERS.items() if word == inner[0].annotation_str)
            column = content.parts[0] if isinstance(content, Columns) else g.vector(content, dtype)
            return self._output(label, column, kind.annotation_str)
        if isinstance(value, List) and not native.is_flat(kind):
            members = enumerate(containers.members(vm, value))
            return {
                "list": [
                    self._result(v, inner[0], native.member_name(name, i, False))
                    for i, v in members
                ]
            }
        texts = list(content) if isinstance(value, List) else [value]
        if not all(isinstance(text, str) and not isinstance(text, DynamicString) for text in texts):
            raise ExportError(
                f"the output '{label}' is a {kind.annotation_str} that ONNX cannot compute; "
                "return tensors and numbers"
            )
        many = isinstance(value, List)
        self._results.append(
            ValueSpec(label, "List[str]" if many else "str", None, (len(texts),) * many)
        )
        return literal(texts) if many else value

    def _output(self, name: str, value: Value, kind: str) -> dict[str, Any]:
        _refuse_bfloat16(value.dtype, f"the output '{name}'")
        port = native.flat_name(name)
        while port in self._outputs or port in self.interface.inputs:
            port = f"output.{port}"
        learned = next((s for s in self._plan.signature.outputs if s.name == name), ValueSpec(name))
        shape = self._named(value, name, learned.shape)
        # ONNX requires a rank for every output. A rank that varies is declared as the example's.
        rank = value.sample((0,)).dim() if value.shape is None else 0
        self._shapes[port] = [None] * rank if shape is None else shape
        self._outputs[port] = value
        dtype = str(value.dtype).removeprefix("torch.")
        self._results.append(
            ValueSpec(
                name, kind, dtype, None if shape is None else tuple(shape), labels=learned.labels
            )
        )
        listed = kind.removeprefix("List[").removesuffix("]")
        return {"output": port, "type": kind if listed == kind else {"list": listed}}

    def _named(
        self, value: Value, name: str, learned: Sequence[int | str] | None
    ) -> list[int | str] | None:
        if value.shape is None:
            return None
        inputs = set(self._dimensions.values())
        followed = (
            learned if learned is not None and len(learned) == value.rank else [0] * value.rank
        )
        return [
            dim if isinstance(dim, int)
            else self._dimensions.get(dim) or (seen if seen in inputs else f"{name}_dim{axis}")
            for axis, (dim, seen) in enumerate(zip(value.shape, followed, strict=True))
        ]  # fmt: skip
