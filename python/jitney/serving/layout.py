"""Finds the models under some paths: files, jitney's or Triton's folders, and folders of those."""

import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from jitney.errors import Error, LoadError
from jitney.folders import manifest_in, read_manifest

SUFFIXES = (".pt", ".onnx", ".pt2", ".jit", ".ts", ".torchscript")
CONFIG = "config.pbtxt"

Fingerprint = frozenset[tuple[str, int, int, int]]


def versions_in(folder: Path) -> list[int]:
    numbered = (entry for entry in folder.iterdir() if re.fullmatch(r"0|[1-9]\d{0,17}", entry.name))
    return sorted(int(entry.name) for entry in numbered if entry.is_dir())


def _is_model_folder(path: Path) -> bool:
    return path.is_dir() and ((path / CONFIG).is_file() or bool(versions_in(path)))


def find_models(paths: Iterable[Path]) -> Iterator[tuple[str, Path]]:
    """Each one's name, and its file or folder. A name may come twice."""
    for path in paths:
        if not path.is_dir():
            yield path.stem, path
        elif manifest := manifest_in(path):
            try:
                yield read_manifest(path, manifest, name=str)["name"], path
            except LoadError:  # Loading it says why.
                yield path.resolve().name, path
        elif _is_model_folder(path):
            yield path.resolve().name, path.resolve()
        else:
            for entry in sorted(path.iterdir()):
                if entry.name.startswith("."):
                    continue
                if entry.suffix in SUFFIXES and entry.is_file():
                    yield entry.stem, entry
                elif _is_model_folder(entry) or manifest_in(entry):
                    yield entry.name, entry


def model_file(folder: Path, name: str | None) -> Path:
    """In a version's folder."""
    for candidate in [name] if name else ["model.pt", "model.onnx", "model.pt2"]:
        path = folder / candidate
        if path.exists():
            return path / "model.onnx" if path.is_dir() else path
    raise LoadError(f"'{folder}' has no {name or 'model.pt or model.onnx'}")


def fingerprint(path: Path) -> Fingerprint:
    """Changes when any of a model's files does. Empty if there are none."""
    files = path.rglob("*") if path.is_dir() else [path, path.with_name(f"{path.name}.data")]
    marks = set()
    for file in files:
        try:
            status = file.stat()
        except OSError:  # It has gone meanwhile.
            continue
        if file.is_file() and not (file.name.startswith(".") and file != path):
            marks.add((str(file), status.st_size, status.st_mtime_ns, status.st_ino))
    return frozenset(marks)


def refuse_native_code(path: Path) -> None:
    """By content, whatever the file's name."""
    try:
        with zipfile.ZipFile(path) as archive:
            records = {name.partition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, UnicodeDecodeError):
        with path.open("rb") as file:
            if file.read(2) == b"PK":
                raise LoadError(f"'{path}' is damaged or incomplete; copy it again") from None
        return
    if "constants.pkl" not in records and records & {
        "archive_format",
        "serialized_exported_program.json",
    }:
        raise Error(
            f"'{path}' is a .pt2 file, and loading one runs code from it; if you trust the "
            "repository, pass --allow-native-code"
        )
