"""Runs a folder of stages from ``jitney split``, in this process or on other machines."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from jitney._native import native
from jitney.common.folders import SPLIT, digest_of, read_manifest
from jitney.common.nested import leaves, map_leaves
from jitney.errors import LoadError
from jitney.model.formats.interface import KEY
from jitney.model.model import Model
from jitney.model.signature import ValueSpec


@dataclass(frozen=True)
class _Array:
    """A tensor as bytes that pickle without a copy. The memory layout is kept, since later stages
    may depend on the strides."""

    data: np.ndarray
    dtype: torch.dtype
    #: The tensor's dimensions in memory order, outermost first, and their sizes.
    order: list[int]
    sizes: torch.Size

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Array":
        strides = tensor.stride()
        order = sorted(range(tensor.dim()), key=lambda axis: -strides[axis])
        dense = tensor.permute(order).cpu().resolve_conj().resolve_neg().contiguous()
        flat = dense.as_strided([dense.numel()], [1])
        return cls(flat.view(torch.uint8).numpy(), tensor.dtype, order, dense.shape)

    def tensor(self) -> torch.Tensor:
        flat = torch.empty(self.sizes.numel(), dtype=self.dtype)
        flat.view(torch.uint8).numpy()[:] = self.data
        return flat.view(self.sizes).permute(np.argsort(self.order).tolist())


@dataclass(frozen=True)
class Wire:
    """The values that one stage passes to the next, in a form that can be pickled."""

    values: Any

    @property
    def nbytes(self) -> int:
        return sum(x.data.nbytes for x in leaves(self.values) if isinstance(x, _Array))


def to_wire(values: Sequence[Any]) -> Wire:
    # A named tuple's class is made on the fly, and would not pickle.
    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(plain, value))
        return _Array.of(value) if isinstance(value, torch.Tensor) else value

    return Wire(plain(values))


def from_wire(wire: Wire) -> Sequence[Any]:
    return map_leaves(wire.values, lambda x: x.tensor() if isinstance(x, _Array) else x)


def read_split(folder: Path) -> dict[str, Any]:
    manifest = read_manifest(
        folder, SPLIT, files=list, sha256=list, inputs=list, outputs=int, metadata=dict
    )
    files = manifest["files"]
    if len(files) != len(manifest["sha256"]) or any(Path(str(f)).name != f for f in files):
        raise LoadError(f"'{folder / SPLIT}' lists its files wrongly; run jitney split again")
    return manifest


class Pipeline:
    """A split model. ``run_stages`` maps a list of micro-batches to their final results."""

    def __init__(
        self, manifest: dict[str, Any], run_stages: Callable[[list[Wire]], list[Wire]]
    ) -> None:
        self._run_stages, self._stages = run_stages, len(manifest["files"])
        self.inputs = [ValueSpec(name) for name in manifest["inputs"]]
        self.outputs = [
            ValueSpec(native.member_name(None, index, False))
            for index in range(manifest["outputs"])
        ]
        self.metadata: dict[str, str] = manifest["metadata"]
        self.operators: list[str] = manifest["operators"]
        self.warnings: list[str] = []
        self.optimizations: list[str] = []
        self.weight_bytes: int = manifest["weight_bytes"]
        self.data_branch: str = manifest["data_branch"]
        self._types = [entry["type"] for entry in json.loads(self.metadata[KEY])["arguments"]]
        #: Whether each input has a batch dimension. Set it only if the samples are independent.
        self.has_rows: list[bool] = []

    def run(self, values: list[Any]) -> list[Any]:
        values = [
            x if t == "Tensor" else x.item() for x, t in zip(values, self._types, strict=True)
        ]
        sizes = {len(x) for x, rows in zip(values, self.has_rows, strict=False) if rows}
        count = min(*sizes, self._stages) if len(sizes) == 1 else 1
        if count <= 1:
            return list(leaves(from_wire(self._run_stages([to_wire(values)])[0])))
        parts = [
            x.tensor_split(count) if rows else [x] * count
            for x, rows in zip(values, self.has_rows, strict=True)
        ]
        results = self._run_stages([to_wire(batch) for batch in zip(*parts, strict=True)])
        outputs = zip(*(leaves(from_wire(result)) for result in results), strict=True)
        return [torch.cat(output) for output in outputs]


def open_here(folder: Path, device: str, load_stage: Callable[[Path, str], Model]) -> Pipeline:
    """Loads every stage into this process."""
    manifest, stages = read_split(folder), []
    for name, digest in zip(manifest["files"], manifest["sha256"], strict=True):
        stages.append(load_stage(folder / name, device))
        if digest_of(folder / name) != digest:
            raise LoadError(f"'{name}' does not belong with the other stages; split it again")

    def run_stages(batches: list[Wire]) -> list[Wire]:
        for stage in stages:
            batches = [to_wire(stage(*from_wire(batch))) for batch in batches]
        return batches

    return Pipeline(manifest, run_stages)
