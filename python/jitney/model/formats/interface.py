"""Writes the metadata from which the runtime restores a flat program's nested arguments, results
and state. docs/export.md specifies the format."""

import base64
import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from jitney._native import native
from jitney.errors import ExportError
from jitney.model.model import Model
from jitney.model.signature import Signature

KEY = "jitney.interface"
VERSION = 1


def literal(value: Any) -> Any:
    """Encodes a constant as the metadata's JSON."""
    if isinstance(value, dict):
        return {"dict": [[key, literal(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": list(map(literal, value))}
    return value


def tuple_entry(value: Any, members: list[Any]) -> dict[str, Any]:
    """The metadata's JSON for a tuple like ``value``, which may be a named one."""
    fields = getattr(value, "_fields", None)
    named = {"name": type(value).__name__, "fields": list(fields)} if fields else {}
    return {"tuple": members, **named}


@dataclass
class StateSlot:
    name: str
    input: str
    output: str
    initial: torch.Tensor


@dataclass
class Interface:
    method: str
    #: Each argument has ``name``, ``type`` and optionally ``default``.
    arguments: list[dict[str, Any]] = field(default_factory=list)
    result: Any = None
    #: The program's input for each flat name.
    inputs: dict[str, str] = field(default_factory=dict)
    #: The inputs that can have only one value.
    fixed: dict[str, Any] = field(default_factory=dict)
    state: list[StateSlot] = field(default_factory=list)

    def metadata(self, signature: Signature, example: Mapping[str, Any]) -> dict[str, str]:
        files = native.extra_files(self.method, signature, dict(example))
        slots = []
        for index, slot in enumerate(self.state):
            tensor = slot.initial.detach().cpu().contiguous()
            data = tensor.view(-1).view(torch.uint8) if tensor.numel() else torch.zeros(0)
            initial = {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": tensor.shape}
            if data.any():
                initial["file"] = name = f"jitney_state_{index}.bin"
                files[name] = data.numpy().tobytes()
            slots.append(vars(slot) | {"initial": initial})
        fixed = {name: literal(value) for name, value in self.fixed.items()}
        text = json.dumps({"version": VERSION, **vars(self), "fixed": fixed, "state": slots})
        return {KEY: text} | {
            name: (base64.b64encode(data) if name.endswith(".bin") else data).decode()
            for name, data in files.items()
        }


def plain_interface(model: Model) -> Interface:
    """The interface of a program that takes the model's inputs, and returns the tensors of its
    result in order as ``output_0``, ``output_1`` and so on. The model must have an example."""
    specs = model.signature.inputs
    for spec in specs:
        if spec.type not in ("Tensor", "int", "float", "bool") or "." in spec.name:
            raise ExportError(f"the input '{spec.name}' is neither a plain tensor nor a number")
    return Interface(
        model.method_name,
        arguments=[{"name": spec.name, "type": spec.type} for spec in specs],
        result=_template(model.stream()(**model.example), itertools.count()),
        inputs={spec.name: spec.name for spec in specs},
    )


def _template(value: Any, indices: Iterator[int]) -> Any:
    if isinstance(value, torch.Tensor):
        return {"output": native.member_name(None, next(indices), False), "type": "Tensor"}
    if isinstance(value, dict):
        return {"dict": [[key, _template(item, indices)] for key, item in value.items()]}
    if isinstance(value, list):
        return {"list": [_template(item, indices) for item in value]}
    if isinstance(value, tuple):
        return tuple_entry(value, [_template(item, indices) for item in value])
    if value is not None:
        raise ExportError("the model returns values that are not tensors")
    return None
