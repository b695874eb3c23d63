"""Adds nodes and constants to a graph."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import onnx
import torch

from jitney.export.graph import inference, opsets, sizes
from jitney.export.graph.dtypes import FROM_ONNX, dtype_of, raw_bytes, to_onnx
from jitney.export.graph.nodes import Node, Scope
from jitney.export.graph.sizes import Dim
from jitney.export.graph.value import Owner, Value
from jitney.export.signals import Unsupported

_SMALL = 64  # Constants of up to this many elements are deduplicated by content.


class Emitter(Owner):
    def __init__(self, opset: int, prefix: str) -> None:
        self.opset = opset
        self.scope = self.main = Scope()
        #: The constants that some node uses.
        self.constants: dict[str, torch.Tensor] = {}
        #: Readable names for weights, by the address of their storage.
        self.weight_names: dict[int, str] = {}
        #: Every value that is not a constant, by name.
        self.variables: dict[str, Value] = {}
        #: The node that produces each value, by the value's name.
        self.producers: dict[str, Node] = {}
        self._constant_names: dict[Any, str] = {}
        self._suffixes = (f"{prefix}_{serial}" for serial in itertools.count())

    def new_name(self) -> str:
        return next(self._suffixes)

    @abstractmethod
    def static(self, value: Any) -> Any: ...

    @contextmanager
    def within(self, scope: Scope) -> Iterator[Scope]:
        outer, self.scope = self.scope, scope
        try:
            yield scope
        finally:
            self.scope = outer

    def variable(
        self,
        dtype: torch.dtype,
        shape: Sequence[Dim] | None,
        sequence: bool = False,
        name: str = "",
    ) -> Value:
        """A new value, for an input or for the output of a node that the caller adds."""
        to_onnx(dtype)
        dims = None if shape is None else tuple(shape) if sequence else sizes.name_unknowns(shape)
        name = name or self.new_name()
        self.variables[name] = Value(self, name, dtype, dims, sequence)
        return self.variables[name]

    def constant(self, data: Any, dtype: torch.dtype | None = None) -> Value:
        """Makes a constant from a tensor, a number or a list of numbers. Python floats default to
        float32."""
        if isinstance(data, torch.Tensor):
            tensor = data if dtype is None else data.to(dtype)
        else:
            exact = torch.tensor(data, dtype=torch.int64 if data in ([], ()) else None)
            if exact.is_floating_point():
                exact = torch.tensor(data, dtype=torch.float64)
                dtype = dtype or torch.float32
            tensor = exact.to(dtype or exact.dtype)
        value = Value(self, "", tensor.dtype, tuple(tensor.shape), constant=tensor)
        short = tensor.dim() <= 1 and tensor.numel() <= inference.MAX_ENTRIES
        if short and tensor.dtype == torch.int64:
            value.entries = tuple(tensor.reshape(-1).tolist())
        return value

    def name_of(self, value: Value) -> str:
        tensor = value.constant
        if tensor is None:
            return value.name
        if tensor.layout != torch.strided or tensor.is_quantized:
            raise Unsupported("ONNX Runtime has no sparse or quantized tensors")
        to_onnx(tensor.dtype)
        small = tensor.numel() <= _SMALL
        content = bytes(raw_bytes(tensor)) if small else (tensor.data_ptr(), tensor.stride())
        key = tensor.dtype, tensor.shape, content
        if key not in self._constant_names:
            name = self.weight_names.get(tensor.untyped_storage().data_ptr(), "")
            if not name or name in self.constants:
                name = name + self.new_name()
            self._constant_names[key] = name
            self.constants[name] = tensor
        return self._constant_names[key]

    def cast(self, value: Any, dtype: torch.dtype) -> Value:
        """Converts a value or a Python number to ``dtype``."""
        if not isinstance(value, Value):
            return self.constant(value, dtype)
        if value.dtype == dtype:
            return value
        # Only small constants are converted now, so that weights keep their dtype in the file.
        if value.constant is not None and value.constant.numel() <= _SMALL:
            return self.constant(value.constant, dtype)
        return self._add("Cast", [value], {"to": to_onnx(dtype)}, 1)[0]

    def vector(self, items: Sequence[Any], dtype: torch.dtype = torch.int64) -> Value:
        """Concatenates numbers, scalars and vectors into one vector."""
        parts: list[Value] = []
        for known, run in itertools.groupby(items, lambda item: not isinstance(item, Value)):
            if known:
                parts.append(self.constant(list(run), dtype))
                continue
            for item in run:
                part = self.cast(item, dtype)
                parts.append(part if part.shape else self.op("Reshape", part, [-1]))
        if len(parts) < 2:
            return parts[0] if parts else self.constant([], dtype)
        return self.op("Concat", *parts, axis=0)

    def op(self, op: str, *inputs: Any, **attributes: Any) -> Value:
        """Adds a node, written as in opset 18, and returns its first output.

        An input may be a number or a list, which is converted to the dtype that the operator needs.
        An attribute that is known only at run time is fixed at the example's value.
        """
        return self.ops(op, 1, *inputs, **attributes)[0]

    def ops(self, op: str, count: int, *inputs: Any, **attributes: Any) -> list[Value]:
        """As :meth:`op`, for ``count`` outputs."""
        schema = opsets.schema_of(op, opsets.WRITTEN_FOR)
        values = self._operands(schema, inputs)
        attributes = self._attributes(schema, attributes)
        if op == "CastLike" and values[1] is not None:
            return [self.cast(inputs[0], values[1].dtype)]
        if op == "Cast":
            return [self.cast(inputs[0], FROM_ONNX[attributes["to"]])]
        if op == "Identity" and values[0] is not None:
            return [values[0]]
        return self._emit(op, count, values, attributes)

    def _emit(
        self, op: str, count: int, inputs: opsets.Inputs, attributes: dict[str, Any]
    ) -> list[Value]:
        """Adds a node that :meth:`ops` was asked for. A subclass may add other nodes instead."""
        return self.uncorrected(op, count, inputs, attributes)

    def uncorrected(
        self, op: str, count: int, inputs: opsets.Inputs, attributes: dict[str, Any]
    ) -> list[Value]:
        """Adds the node without corrections, adapted to the graph's opset and to a dtype for which
        ONNX Runtime has a kernel."""
        schema = opsets.schema_of(op, opsets.WRITTEN_FOR)
        values, attributes = list(inputs), dict(attributes)
        opsets.fit(op, values, attributes, self.opset)
        narrowed = {}
        for index, value in enumerate(values):
            variable = opsets.type_variable(schema.inputs, index)
            if value is not None and not value.sequence:
                wide = opsets.working_dtype(op, self.opset, variable, value.dtype)
                if wide != value.dtype:
                    narrowed[variable] = value.dtype
                    values[index] = widened = self.cast(value, wide)
                    self._refuse_rounding(widened, value.dtype)
        results = []
        for index, value in enumerate(self._add(op, values, attributes, count)):
            dtype = narrowed.get(opsets.type_variable(schema.outputs, index), value.dtype)
            self._refuse_rounding(value, dtype)
            results.append(self.cast(value, dtype))
        return results

    @abstractmethod
    def _refuse_rounding(self, value: Value, dtype: torch.dtype) -> None:
        """Where the floats in ``value`` stand for integers of ``dtype``, makes the graph refuse
        those that are too large to be exact."""

    def foreign_op(
        self,
        domain: str,
        op: str,
        inputs: Sequence[Value | None],
        dtype: torch.dtype,
        shape: Sequence[Dim] | None,
        **attributes: Any,
    ) -> Value:
        """Adds a node of another domain than ONNX's own. The caller gives its output's dtype and
        shape."""
        output = self.variable(dtype, shape)
        self.append(op, inputs, [output], attributes).domain = domain
        return output

    def append(
        self,
        op: str,
        inputs: Sequence[Value | None],
        outputs: Sequence[Value],
        attributes: dict[str, Any],
    ) -> Node:
        names = ["" if value is None else self.name_of(value) for value in inputs]
        node = Node(op, names, [value.name for value in outputs], attributes)
        self.scope.nodes.append(node)
        self.producers.update(dict.fromkeys(node.outputs, node))
        return node

    def _operands(self, schema: onnx.defs.OpSchema, inputs: Sequence[Any]) -> opsets.Inputs:
        variables = [opsets.type_variable(schema.inputs, i) for i in range(len(inputs))]
        dtypes = {"tensor(int64)": torch.int64, "tensor(float)": torch.float32}
        dtypes |= {
            v: x.dtype for v, x in zip(variables, inputs, strict=True) if isinstance(x, Value)
        }
        values: opsets.Inputs = []
        for variable, given in zip(variables, inputs, strict=True):
            if isinstance(given, list | tuple):
                usual = dtype_of(given[0]) if given else torch.int64
                usual = torch.float32 if usual == torch.float64 else usual
                values.append(self.vector(given, dtypes.get(variable, usual)))
            elif given is None or isinstance(given, Value):
                values.append(given)
            else:
                values.append(self.constant(given, dtypes.get(variable)))
        while values and values[-1] is None:
            values.pop()
        return values

    def _attributes(self, schema: onnx.defs.OpSchema, given: dict[str, Any]) -> dict[str, Any]:
        """Converts attributes to their declared types. Omits those at their default, which older
        opsets may not know."""
        kinds = onnx.defs.OpSchema.AttrType
        casts = {kinds.FLOAT: float, kinds.FLOATS: float, kinds.INT: int, kinds.INTS: int}
        attributes = {}
        for name, value in given.items():
            if value is None:
                continue
            if name not in schema.attributes:
                raise Unsupported(f"{schema.name} has no attribute {name}")
            formal, value = schema.attributes[name], self.static(value)
            if formal.type in (kinds.FLOATS, kinds.INTS):
                value = tuple(map(casts[formal.type], value))
            elif formal.type in casts:
                value = casts[formal.type](value)
            if formal.default_value.type and not isinstance(value, tuple | list):
                default = onnx.helper.get_attribute_value(formal.default_value)
                if value == (default.decode() if isinstance(default, bytes) else default):
                    continue
            attributes[name] = value
        return attributes

    def _add(
        self, op: str, inputs: opsets.Inputs, attributes: dict[str, Any], count: int
    ) -> list[Value]:
        names = tuple("" if value is None else self.name_of(value) for value in inputs)
        settings = [(k, self.name_of(self.constant(v)) if isinstance(v, torch.Tensor) else repr(v))
                    for k, v in attributes.items()]  # fmt: skip
        key = op, names, count, tuple(settings)
        if key not in self.scope.cache:
            described = inference.infer(op, inputs, attributes, count, self.opset)
            outputs = [self.variable(*description) for description in described]
            first = outputs[0]
            if first.dtype == torch.int64 and first.shape is not None and first.rank <= 1:
                first.entries = inference.entries_of(op, inputs, attributes)
            if first.entries is not None and all(isinstance(e, int) for e in first.entries):
                outputs = [self.constant(list(first.entries) if first.rank else first.entries[0])]
            else:
                self.append(op, inputs, outputs, attributes)
            self.scope.cache[key] = outputs
        return [replace(value) for value in self.scope.cache[key]]
