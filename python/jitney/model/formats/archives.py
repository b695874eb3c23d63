"""Reads and writes TorchScript archives, and the extra files that they carry."""

import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from jitney.common.files import StrPath


def extra_files(path: StrPath) -> dict[str, bytes]:
    with zipfile.ZipFile(path) as archive:
        return {
            extra: archive.read(name) for name in archive.namelist() if (extra := _extra_name(name))
        }


def save_module(module: Any, path: Path, files: Mapping[str, bytes] | None = None) -> None:
    # Given a path, torch writes the file itself, and aborts the process if the disk is full.
    with path.open("wb") as file:
        torch.jit.save(module, file, _extra_files=dict(files or {}))


def copy_with_extra_files(source: StrPath, target: Path, files: Mapping[str, bytes]) -> None:
    """Copies an archive's code and weights byte for byte, with ``files`` as its extra files."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for record in old.infolist():
            if not _extra_name(record.filename):
                copy = zipfile.ZipInfo(record.filename)
                copy.compress_type, copy.file_size = record.compress_type, record.file_size
                with old.open(record) as reader, new.open(copy, "w") as writer:
                    shutil.copyfileobj(reader, writer)
        root = old.namelist()[0].partition("/")[0]
        for name, data in files.items():
            new.writestr(zipfile.ZipInfo(f"{root}/extra/{name}"), data)


def _extra_name(record: str) -> str:
    """The name of the extra file that an archive record holds, or "" if it holds something else."""
    parts = record.split("/", 2)
    return parts[2] if len(parts) == 3 and parts[1] == "extra" else ""
