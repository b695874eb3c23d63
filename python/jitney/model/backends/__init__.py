"""Backends that only Python can reach. The C++ runtime puts its checks and state around them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from jitney.model.model import Model
from jitney.model.signature import ValueSpec


class Program(Protocol):
    """As ``jitney::Program`` and ``jitney::ProgramInfo`` in C++."""

    inputs: list[ValueSpec]
    outputs: list[ValueSpec]
    metadata: dict[str, str]
    operators: list[str]
    warnings: list[str]
    weight_bytes: int
    data_branch: str
    optimizations: list[str]

    def run(self, values: list[Any]) -> list[Any]: ...


def open_program(
    path: Path, format: str, device: str, load_stage: Callable[[Path, str], Model]
) -> Program:
    if format == "pipeline":
        from jitney.model.backends.pipeline import open_here

        return open_here(path, device, load_stage)
    from jitney.model.backends.exported import ExportedProgram

    return ExportedProgram(path, device)
