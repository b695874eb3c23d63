"""Finds the models under some paths: files, jitney's or Triton's folders, and folders of those."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from jitney.common.folders import manifest_in, read_manifest
from jitney.errors import LoadError

_MODEL_SUFFIXES = {".pt", ".onnx", ".pt2", ".jit", ".ts", ".torchscript"}
# A file with one of these may be TorchScript, a checkpoint, or a model for another runtime. Loading
# it tells which, and the repository's index gives the reason if it cannot be served.
_POSSIBLE_SUFFIXES = {
    *(".ptl", ".pth", ".ptc", ".script", ".model", ".zip", ".pkl", ".ckpt", ".safetensors", ".mar"),
    *(".pte", ".ort", ".tflite", ".pb", ".h5", ".keras", ".gguf", ".engine", ".plan"),
}
CONFIG = "config.pbtxt"

Fingerprint = frozenset[tuple[str, int, int, int]]


def versions_in(folder: Path) -> list[int]:
    numbered = (entry for entry in folder.iterdir() if re.fullmatch(r"0|[1-9]\d{0,17}", entry.name))
    return sorted(int(entry.name) for entry in numbered if entry.is_dir())


def _is_model_folder(path: Path) -> bool:
    return path.is_dir() and ((path / CONFIG).is_file() or bool(versions_in(path)))


def local_paths(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Raises :class:`LoadError` for a URL, whose two slashes ``Path`` may have made into one."""
    local = [Path(path) for path in paths]
    for path in local:
        if (url := re.match(r"([A-Za-z][\w+.-]*):(/|$)", str(path))) and not path.exists():
            # The rest of a URL may hold a password or a signature.
            raise LoadError(
                f"cannot serve '{url[1]}://...': URLs are not supported; download the models or "
                "mount their storage, and give the local path"
            )
    return local


def find_models(paths: Iterable[Path]) -> Iterator[tuple[str, Path]]:
    """Yields each model's name, and its file or folder. Two models may have the same name."""
    found: list[tuple[str, Path]] = []
    possible: list[Path] = []
    for path in paths:
        if not path.is_dir():
            found.append((path.stem, path))
        elif manifest := manifest_in(path):
            try:
                found.append((read_manifest(path, manifest, name=str)["name"], path))
            except LoadError:  # Loading the folder will report the error.
                found.append((path.resolve().name, path))
        elif _is_model_folder(path):
            found.append((path.resolve().name, path.resolve()))
        else:
            for entry in sorted(path.iterdir()):
                if entry.name.startswith("."):
                    continue
                if entry.suffix.lower() in _MODEL_SUFFIXES and entry.is_file():
                    found.append((entry.stem, entry))
                elif entry.suffix.lower() in _POSSIBLE_SUFFIXES and entry.is_file():
                    possible.append(entry)
                elif _is_model_folder(entry) or manifest_in(entry):
                    found.append((entry.name, entry))
    yield from found
    # A checkpoint often lies beside the model that was made from it, and must not take its name.
    claims = Counter([name for name, _ in found] + [path.stem for path in possible])
    for path in possible:
        yield path.stem if claims[path.stem] == 1 else path.name, path


def relative_to_repository(message: str, model: Path) -> str:
    """Rewrites a message for clients, so that paths begin at the model's file or folder."""
    folders = {
        model.parent,
        model.parent.absolute(),
        model.parent.resolve(),
        model.resolve().parent,
    }
    longest_first = sorted((f"{folder}/" for folder in folders), key=len, reverse=True)
    return re.sub(rf"(?<![\w/.-])(?:{'|'.join(map(re.escape, longest_first))})", "", message)


def model_file(folder: Path, name: str | None) -> Path:
    """Finds the model's file in the folder of one version."""
    for candidate in [name] if name else ["model.pt", "model.onnx", "model.pt2"]:
        path = folder / candidate
        if path.exists():
            return path / "model.onnx" if path.is_dir() else path
    raise LoadError(f"'{folder}' has no {name or 'model.pt or model.onnx'}")


def fingerprint(path: Path) -> Fingerprint:
    """A value that changes whenever one of a model's files does. Empty if there are no files."""
    files = path.rglob("*") if path.is_dir() else [path, path.with_name(f"{path.name}.data")]
    marks = set()
    for file in files:
        try:
            status = file.stat()
        except OSError:  # The file was deleted meanwhile.
            continue
        if file.is_file() and not (file.name.startswith(".") and file != path):
            marks.add((str(file), status.st_size, status.st_mtime_ns, status.st_ino))
    return frozenset(marks)
