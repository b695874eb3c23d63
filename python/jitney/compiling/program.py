"""The program in a .jitney file, while it is being built. docs/standalone.md has the format."""

from dataclasses import dataclass, field
from typing import Any

import torch

from jitney.compiling.container import DTYPES
from jitney.torchscript.syntax import Variable


class Unstorable(Exception):
    """The format cannot hold a value."""


@dataclass
class Statement:
    op: str
    inputs: list[Variable]
    outputs: list[Variable]
    blocks: list["Body"] = field(default_factory=list)
    #: ``source`` and ``state``, where they apply.
    details: dict[str, Any] = field(default_factory=dict)


@dataclass
class Body:
    inputs: list[Variable] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    outputs: list[Variable] = field(default_factory=list)

    def call(self, op: str, *inputs: Variable, results: int = 1) -> list[Variable]:
        outputs = [Variable() for _ in range(results)]
        self.statements.append(Statement(op, list(inputs), outputs))
        return outputs


class Program:
    def __init__(self) -> None:
        self.body = Body()
        self.tensors: dict[str, torch.Tensor] = {}
        self.state: dict[str, Any] = {}
        self._constants: dict[str, tuple[Variable, Any]] = {}
        self._tensor_names: dict[Any, str] = {}

    def constant(self, value: Any) -> Variable:
        encoded = self.encode(value)
        return self._constants.setdefault(repr(encoded), (Variable(), encoded))[0]

    def encode(self, value: Any) -> Any:
        """A value's JSON. Its tensors are added to :attr:`tensors`. Raises :class:`Unstorable`."""
        if value is None or isinstance(value, int | str):
            return value
        if isinstance(value, float):
            return {"float": repr(value)}
        if isinstance(value, torch.device):
            return "cpu"
        if isinstance(value, dict):
            return [self.encode(part) for pair in value.items() for part in pair]
        if isinstance(value, list | tuple):
            return [self.encode(item) for item in value]
        if not isinstance(value, torch.Tensor):
            raise Unstorable(f"a {type(value).__name__}")
        require_storable(value)
        key = value.data_ptr(), value.dtype, value.shape, value.stride(), value.is_neg()
        name = self._tensor_names.setdefault(key, str(len(self.tensors)))
        self.tensors.setdefault(name, value)
        return {"tensor": name}

    def as_json(self) -> dict[str, Any]:
        """The fields ``state``, ``constants`` and ``body``."""
        slots = {variable: i for i, (variable, _) in enumerate(self._constants.values())}

        def define(variables: list[Variable]) -> list[int]:
            return [slots.setdefault(variable, len(slots)) for variable in variables]

        def statement_json(statement: Statement) -> dict[str, Any]:
            entry = {"op": statement.op, "in": [slots[x] for x in statement.inputs]}
            if statement.blocks:
                entry["blocks"] = list(map(body_json, statement.blocks))
            return entry | {"out": define(statement.outputs)} | statement.details

        def body_json(body: Body) -> Any:
            return {
                "in": define(body.inputs),
                "ops": list(map(statement_json, body.statements)),
                "out": [slots[x] for x in body.outputs],
            }

        return {
            "state": [{"name": name, "value": value} for name, value in self.state.items()],
            "constants": [encoded for _, encoded in self._constants.values()],
            "body": body_json(self.body),
        }


def require_storable(tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Unstorable("a sparse or nested tensor")
    if tensor.dtype not in DTYPES:
        raise Unstorable(f"a tensor of {str(tensor.dtype).removeprefix('torch.')}")
    if tensor.dim() > 8:
        raise Unstorable("a tensor of over 8 dimensions")
