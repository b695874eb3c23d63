"""Interprets a frozen TorchScript graph in Python, so that ``torch.export`` can trace it."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_false, statically_known_true

from jitney.errors import ExportError

_MAX_STEPS = 256

#: Python's versions of operators on numbers and lists. torch's would turn symbolic sizes into
#: constants.
_SCALAR_OPERATORS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "gt", "ge", "floordiv")
    },
    "add_": operator.add,
    "mul_": operator.mul,
    "div": operator.truediv,
    "remainder": operator.mod,
    "floor_divide": operator.floordiv,
    "Int": torch.sym_int,
    "IntImplicit": torch.sym_int,
    "Float": torch.sym_float,
    "ScalarImplicit": lambda x: x,
    "list": list,
    "len": len,
    "slice": lambda items, start, end, step: items[start:end:step],
    "__getitem__": operator.getitem,
    "__not__": torch.sym_not,
    "__and__": operator.and_,
    "__or__": operator.or_,
    "__contains__": operator.contains,
}
#: Operators that Python implements for every type of argument.
_PYTHON_OPERATORS: dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::TupleIndex": operator.getitem,
    "prim::unchecked_cast": lambda x: x,
    "prim::Uninitialized": lambda: None,
    "prim::NumToTensor": lambda x: _Size(x),
    "prim::dtype": lambda x: x.dtype,
    "prim::device": lambda x: x.device,
    "prim::layout": lambda x: x.layout,
    "prim::is_nested": lambda x: False,
    "aten::size": lambda x, *axis: x.size(*axis) if axis else list(x.shape),
    "aten::dim": lambda x: x.dim(),
    "aten::numel": lambda x: x.numel(),
    "aten::len": lambda x: x.size(0) if isinstance(x, Tensor) else len(x),
    "aten::append": lambda items, item: items.append(item) or items,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
}


class _Size:
    """A size that a trace has wrapped in a tensor."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Replay(torch.nn.Module):
    def __init__(self, graph: Any) -> None:
        super().__init__()
        self._graph = graph
        self._constants: dict[int, Any] = {}
        for node in graph.findAllNodes("prim::Constant"):
            key, value = node.output().unique(), node.output().toIValue()
            if isinstance(value, Tensor) and value.dim() > 0:
                self.register_buffer(f"constant_{key}", value)
            elif isinstance(value, Tensor) and value.dtype == torch.int64:
                self._constants[key] = _Size(value.item())
            else:
                self._constants[key] = value

    def forward(self, *inputs: Tensor) -> Any:
        return self._run(self._graph, [None, *inputs], {})[0]

    def _run(self, block: Any, given: Sequence[Any], values: dict[int, Any]) -> list[Any]:
        values.update(zip((value.unique() for value in block.inputs()), given, strict=True))
        for node in block.nodes():
            keys = [value.unique() for value in node.outputs()]
            inputs = [values[value.unique()] for value in node.inputs()]
            values.update(zip(keys, self._results(node, inputs, values), strict=True))
        return [values[value.unique()] for value in block.outputs()]

    def _results(self, node: Any, inputs: list[Any], values: dict[int, Any]) -> Sequence[Any]:
        kind = node.kind()
        if kind == "prim::Constant":
            key = node.output().unique()
            return [self._constants.get(key, getattr(self, f"constant_{key}", None))]
        if kind in ("prim::ListUnpack", "prim::TupleUnpack"):
            return list(inputs[0])
        if kind == "prim::If":
            return self._run(_branch(node, inputs[0]), [], values)
        if kind == "prim::Loop":
            steps, keep_going, *carried = inputs
            for step in range(_known(steps)):
                if not _known(keep_going):
                    break
                if step == _MAX_STEPS:
                    raise ExportError(f"a loop has over {_MAX_STEPS} steps")
                keep_going, *carried = self._run(next(node.blocks()), [step, *carried], values)
            return carried
        if kind == "aten::warn":
            return []
        result = _call(node, inputs)
        return result if node.outputsSize() > 1 else [result]


def _known(value: Any) -> Any:
    if isinstance(value, int):
        return value
    if isinstance(value, torch.SymBool) and (
        statically_known_true(value) or statically_known_false(value)
    ):
        return statically_known_true(value)
    raise ExportError("a branch or a loop depends on the inputs' sizes or values")


def _branch(node: Any, condition: Any) -> Any:
    """Chooses the block of an ``If``. For an assertion, it follows the example, which passes it."""
    yes, no = node.blocks()
    checks = any(n.kind() == "prim::RaiseException" for b in (yes, no) for n in b.nodes())
    return yes if (condition if checks else _known(condition)) else no


def _call(node: Any, inputs: list[Any]) -> Any:
    library, name = node.kind().split("::")
    if name in _SCALAR_OPERATORS and not any(isinstance(value, Tensor) for value in inputs):
        if not any(isinstance(value, _Size) for value in inputs):
            return _SCALAR_OPERATORS[name](*inputs)
        plain = [value.value if isinstance(value, _Size) else value for value in inputs]
        if name in ("add", "add_", "sub"):
            plain = [plain[0], plain[1] * plain[2]]
        if name != "div":
            result = _SCALAR_OPERATORS[name](*plain)
            return _Size(result) if node.output().type().kind() == "TensorType" else result
    inputs = [_as_tensor(value) for value in inputs]
    if node.kind() in _PYTHON_OPERATORS:
        return _PYTHON_OPERATORS[node.kind()](*inputs)
    if library == "prim" or node.schema() == "(no schema)":
        raise ExportError(f"torch.export has no counterpart of {node.kind()}")
    schema = torch._C.parse_schema(node.schema())
    call = getattr(getattr(getattr(torch.ops, library), name), schema.overload_name or "default")
    # TorchScript encodes dtypes and memory formats as integers, which torch's operators accept.
    named = dict(zip(schema.arguments, inputs, strict=True))
    return call(
        *(value for argument, value in named.items() if not argument.kwarg_only),
        **{argument.name: value for argument, value in named.items() if argument.kwarg_only},
    )


def _as_tensor(value: Any) -> Any:
    if not isinstance(value, _Size):
        return value
    whole = isinstance(value.value, int | torch.SymInt)
    return torch.scalar_tensor(value.value, dtype=torch.int64 if whole else torch.float64)
