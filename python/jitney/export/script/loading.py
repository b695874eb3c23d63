"""Converts a module's attributes, and other concrete values, to heap values."""

import enum
from typing import Any

import torch

from jitney.export.graph.builder import Builder
from jitney.export.script.heap import Attribute, Dict, List, Object, Tensor
from jitney.export.signals import Unsupported

CPU = torch.device("cpu")


class Loader:
    def __init__(self, g: Builder) -> None:
        self._g = g
        self._tensors: dict[Any, Tensor] = {}
        self._objects: dict[Any, Object] = {}
        #: For each storage, the cells of the tensors that use it.
        self.storages: dict[int, list[Tensor]] = {}

    def to_heap(self, value: Any, path: str | None = None) -> Any:
        """Converts a concrete value. ``path`` names an attribute of the module, whose tensors get
        the same cell each time they are read."""
        saved = path is not None

        def member(key: Any, item: Any) -> Any:
            return self.to_heap(item, None if path is None else f"{path}.{key}")

        if isinstance(value, torch.Tensor):
            return self._tensor(value, path) if path else Tensor(self._g.constant(value), saved)
        if isinstance(value, tuple):
            return tuple(member(*item) for item in enumerate(value))
        if isinstance(value, list):
            return List(tuple(member(*item) for item in enumerate(value)), saved)
        if isinstance(value, dict):
            return Dict({key: member(key, item) for key, item in value.items()}, saved)
        if isinstance(value, torch.device):
            return CPU
        if isinstance(value, torch._C.ScriptModule):
            return self._objects.setdefault(value, Object(value, path or "", {}))
        plain = value is None or isinstance(value, int | float | complex | str | enum.Enum)
        if plain or isinstance(value, torch._C.ScriptObject):
            return value
        fields = {key: Attribute(member(key, item), saved) for key, item in vars(value).items()}
        return Object(None, path or "", fields)

    def attribute(self, owner: Any, name: str) -> Attribute:
        if not isinstance(owner, Object):
            raise Unsupported(f"it reads '{name}' of a C++ class")
        if name not in owner.attributes:
            source = owner.source
            value = None if source is None else name != "training" and source.getattr(name)
            path = f"{owner.path}.{name}" if owner.path else name
            owner.attributes[name] = Attribute(self.to_heap(value, path), saved=source is not None)
        return owner.attributes[name]

    def _tensor(self, tensor: torch.Tensor, path: str) -> Tensor:
        tensor = tensor.detach()
        if tensor.layout != torch.strided or not tensor.numel():
            return Tensor(self._g.constant(tensor), saved=True)
        key = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if key not in self._tensors:
            storage = tensor.untyped_storage().data_ptr()
            self._g.weight_names.setdefault(storage, f"self.{path}")
            self._tensors[key] = Tensor(self._g.constant(tensor), saved=True)
            self.storages.setdefault(storage, []).append(self._tensors[key])
        return self._tensors[key]
