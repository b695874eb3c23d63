"""Runs the lowerings of onnxscript's library on jitney's builder."""

import functools
import inspect
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxscript.evaluator
import torch
from torch.utils._pytree import tree_map

from jitney.export.graph.builder import Builder
from jitney.export.graph.dtypes import FROM_ONNX, to_onnx
from jitney.export.graph.value import Value
from jitney.export.lowerings.registry import IGNORABLE_ARGUMENTS
from jitney.export.signals import Unsupported

_PLAIN = re.compile(r"\b(int|float|bool|str)\b")
_TENSOR = re.compile(r"\b(T[A-Z]\w*|Tensor\w*|[A-Z]{3,}\d*|IntType|RealType)\b")


class Operand(ir.Value):
    """Wraps a value in the class that onnxscript expects."""

    def __init__(self, inner: Value) -> None:
        tensor = ir.TensorType(ir.DataType(to_onnx(inner.dtype)))
        dims = [dim if isinstance(dim, int) else str(dim) for dim in inner.shape or ()]
        super().__init__(
            name=inner.name,
            type=ir.SequenceType(tensor) if inner.sequence else tensor,
            shape=None if inner.shape is None or inner.sequence else ir.Shape(dims),
        )
        self.inner = inner

    @property
    def rank(self) -> int:
        return self.inner.rank

    def __bool__(self) -> bool:
        return self.inner.g.decide(self.inner) if self.inner.shape == () else True


def _forward(name: str) -> Callable[..., Operand]:
    return lambda self, *others: Operand(getattr(self.inner, name)(*_inner(others)))


for _name in ("add", "sub", "mul", "truediv", "and", "or"):
    setattr(Operand, f"__r{_name}__", _forward(f"__r{_name}__"))
    setattr(Operand, f"__{_name}__", _forward(f"__{_name}__"))
for _name in ("neg", "matmul", "mod", "lt", "le", "gt", "ge"):
    setattr(Operand, f"__{_name}__", _forward(f"__{_name}__"))


def _inner(arguments: Any) -> Any:
    return tree_map(lambda x: x.inner if isinstance(x, Operand) else x, arguments)


def _outer(arguments: Any) -> Any:
    return tree_map(lambda x: Operand(x) if isinstance(x, Value) else x, arguments)


def _as_tensor(data: Any) -> Any:
    if isinstance(data, onnx.TensorProto):
        data = ir.serde.deserialize_tensor(data)
    if not isinstance(data, ir.TensorProtocol):
        return torch.from_numpy(data.copy()) if isinstance(data, np.ndarray) else data
    raw = torch.frombuffer(bytearray(data.tobytes() or bytes(8)), dtype=FROM_ONNX[data.dtype])
    return raw[: data.size].view(data.shape.numpy())


class _Evaluator:
    def __init__(self, g: Builder) -> None:
        self._g = g

    def eval_op(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        g, name = self._g, op.name
        if op.domain:
            raise Unsupported(f"its lowering needs {op.domain}::{name}")
        inputs = [_as_tensor(x) for x in _inner(list(args))]
        inputs = [g.constant(x) if torch.is_tensor(x) else x for x in inputs]
        attributes = {k: _as_tensor(v) for k, v in _inner(dict(kwargs)).items() if v is not None}
        if name == "Constant":
            ((key, data),) = attributes.items()
            dtype = {"value_in": torch.int64, "value_fl": torch.float32}.get(key[:8])
            many = isinstance(data, list | tuple)
            return Operand(
                g.vector(data, dtype) if many and dtype else g.cast(data, dtype or data.dtype)
            )
        count = len(op.op_schema.outputs)
        if name == "Split":
            sizes = inputs[1] if len(inputs) > 1 else None
            count = attributes.get("num_outputs") or g.static(g.size(g.op("Identity", sizes), 0))
        if name == "BatchNormalization" and not attributes.get("training_mode"):
            count = 1
        outputs = _outer(g.ops(name, count, *inputs, **attributes))
        return outputs[0] if count == 1 else outputs

    def eval_function(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return function.function(*args, **kwargs)


@functools.cache
def _library() -> Any:
    with warnings.catch_warnings(action="ignore"):
        from onnxscript.function_libs.torch_lib import ops, registration

    del ops  # Importing it fills the registry.
    return registration.default_registry


def find(op: Any) -> Callable[[Builder, list[Any], dict[str, Any]], Any] | None:
    name = op.name()
    if name not in _library() or not _library()[name].overloads:
        return None
    return functools.partial(_call, op, _library()[name].overloads[0])


def _plain(function: Any) -> Callable[..., Any]:
    """The Python function under onnxscript's decorator, which runs directly on the builder."""
    return getattr(function, "func", None) or function.function


def _call(
    op: Any, function: Any, g: Builder, positional: list[Any], keywords: dict[str, Any]
) -> Any:
    parameters = inspect.signature(_plain(function)).parameters
    schema = op._schema.arguments
    pointwise = torch.Tag.pointwise in op.tags
    common = _common_dtype(g, positional) if pointwise else None
    given = dict(zip(parameters, zip(schema, positional, strict=False), strict=False))
    for argument, value in zip(schema[len(given) :], positional[len(given) :], strict=False):
        keywords = keywords | {argument.name: value}
    for name, value in keywords.items():
        argument = next(argument for argument in schema if argument.name == name)
        if name in parameters:
            given[name] = argument, value
        elif name not in IGNORABLE_ARGUMENTS and value != argument.default_value:
            raise Unsupported(f"its lowering ignores {name}")

    arguments = {}
    for name, (argument, value) in given.items():
        annotation, kind = str(parameters[name].annotation), str(argument.real_type)
        if value is None and parameters[name].default is not inspect.Parameter.empty:
            continue
        if "ScalarType" in kind:
            value = to_onnx(
                torch.ops.aten.empty([], dtype=value).dtype if value is not None else g.dtype
            )
        elif (
            argument.name in IGNORABLE_ARGUMENTS
            and parameters[name].default is not inspect.Parameter.empty
        ):
            continue
        elif _PLAIN.search(annotation) and not _TENSOR.search(annotation) and "Tensor" not in kind:
            value = g.static(value)
        elif common and value is not None and argument.name not in ("condition", "mask"):
            value = g.cast(value, common)
        arguments[name] = _outer(value)
    with onnxscript.evaluator.default_as(_Evaluator(g)):
        result = _inner(_plain(function)(**arguments))
    return tuple(result) if isinstance(g.result, tuple) else result


def _common_dtype(g: Builder, arguments: list[Any]) -> torch.dtype:
    """The dtype in which an elementwise operator computes."""
    if g.dtype != torch.bool:
        return g.dtype
    dtypes = [x.dtype for x in arguments if isinstance(x, Value)]
    return functools.reduce(torch.promote_types, dtypes)
