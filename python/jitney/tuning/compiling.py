"""Compiles a TorchScript file into an AOTInductor package with the same arguments and result."""

import json
import re
import zipfile
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from jitney.common.nested import leaves
from jitney.errors import ExportError
from jitney.model import load
from jitney.model.formats.interface import plain_interface
from jitney.torchscript.freezing import FrozenModule
from jitney.tuning.replay import Replay
from jitney.verify.probes import Values, resized

#: A JSON object with the same entries as an exported ONNX file's metadata.
_RECORD = "extra/jitney_metadata.json"


class _Flat(Replay):
    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(leaves(super().forward(*inputs)))


def _any_batch_in_convolutions() -> AbstractContextManager[object]:
    """Stops the choice of a convolution kernel from limiting the batch size. torch chooses by
    whether the batch is under 16, and ``torch.export`` would record that test as a guard, although
    every kernel handles any batch."""
    select = torch._C._select_conv_backend

    def unguarded(input: Any, *args: Any, **kwargs: Any) -> Any:
        shapes = getattr(getattr(input, "fake_mode", None), "shape_env", None)
        with shapes.suppress_guards() if shapes else nullcontext():
            return select(input, *args, **kwargs)

    return mock.patch.object(torch._C, "_select_conv_backend", unguarded)


def compile_package(
    source: Path, path: Path, example: Values, method: str, op_libraries: Sequence[str], device: str
) -> None:
    """The package uses only the sizes of ``example``, and stores the source's example."""
    model = load(source, op_libraries=op_libraries, method=method, optimize=False)
    signature, stored = model.signature, model.example
    example = example or stored
    model = model.with_signature(signature, example)
    if model.stateful:
        raise ExportError("the model has state")
    if custom := [name for name in model.info.operators if not name.startswith("aten::")]:
        raise ExportError(f"a package cannot hold {custom[0]}")
    if any(spec.type != "Tensor" or spec.optional or "." in spec.name for spec in signature.inputs):
        raise ExportError("the model has inputs that are not plain, required tensors")

    free = {
        (spec.name, axis): label
        for spec in signature.inputs
        for axis, label in enumerate(spec.shape or ())
        if isinstance(label, str)
    }
    # torch.export treats a size of 1 as fixed.
    sample = resized(example, [axis for axis in free if example[axis[0]].shape[axis[1]] == 1], 2)
    names = [spec.name for spec in signature.inputs]
    dynamic = [{axis: torch.export.Dim.AUTO for of, axis in free if of == name} for name in names]
    frozen = FrozenModule(source, model, [model.method_name], device)
    with torch.no_grad(), _any_batch_in_convolutions():
        program = torch.export.export(
            _Flat(frozen.graphs[0]),
            tuple(sample[name].to(device) for name in names),
            dynamic_shapes=(tuple(dynamic),),
        )
        torch._inductor.aoti_compile_and_package(
            program, package_path=str(path), inductor_configs={"freezing": True}
        )

    ports = ["input"] if len(names) == 1 else [f"input_{i}" for i in range(len(names))]
    interface = replace(plain_interface(model), inputs=dict(zip(names, ports, strict=True)))
    with zipfile.ZipFile(path, "a") as archive:
        sources = [name for name in archive.namelist() if name.endswith("wrapper.cpp")]
        if bound := re.search(rb"_size\[\d+\] > (\d+)\)", archive.read(sources[0])):
            raise ExportError(f"a free dimension would be limited to {int(bound[1])}")
        root = archive.namelist()[0].partition("/")[0]
        archive.writestr(f"{root}/{_RECORD}", json.dumps(interface.metadata(signature, stored)))
