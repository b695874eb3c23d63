"""Finds the models under some paths: files, jitney's or Triton's folders, and folders of those."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from jitney.common.folders import manifest_in, read_manifest
from jitney.errors import LoadError
from jitney.serving.archive_names import ArchiveNames
from jitney.serving.archives import is_archive

_MODEL_SUFFIXES = {".pt", ".onnx", ".pt2", ".jitney", ".jit", ".ts", ".torchscript"}
# A file with one of these may be TorchScript, a checkpoint, or a model for another runtime. Loading
# it tells which, and the repository's index gives the reason if it cannot be served.
_POSSIBLE_SUFFIXES = {
    *(".ptl", ".pth", ".ptc", ".script", ".model", ".zip", ".pkl", ".ckpt", ".safetensors"),
    *(".pte", ".ort", ".tflite", ".pb", ".h5", ".keras", ".gguf", ".engine", ".plan"),
}
CONFIG = "config.pbtxt"


def versions_in(folder: Path) -> list[int]:
    numbered = (entry for entry in folder.iterdir() if re.fullmatch(r"0|[1-9]\d{0,17}", entry.name))
    return sorted(int(entry.name) for entry in numbered if entry.is_dir())


def _is_model_folder(path: Path) -> bool:
    return path.is_dir() and ((path / CONFIG).is_file() or bool(versions_in(path)))


def is_meant_as_a_model(path: Path) -> bool:
    """False for what is tried only in case it is one: a checkpoint, or an unreadable folder."""
    if path.is_dir():
        return os.access(path, os.R_OK | os.X_OK)
    return path.suffix.lower() in _MODEL_SUFFIXES


def absolute(path: Path) -> Path:
    """Unlike ``Path.resolve``, this keeps a symbolic link, whose target may change."""
    return Path(os.path.abspath(path))  # noqa: PTH100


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


class Scanner:
    """Lists the models again and again. While a folder is missing or cannot be read, its models
    stay as they were: its storage may only be remounting.

    Args:
        named: More models, each one file or folder, under names of their own.
    """

    def __init__(self, paths: Sequence[Path], named: Mapping[str, Path] | None = None) -> None:
        self.named = dict(named or {})
        self._archives = ArchiveNames()
        self._folders = {path for path in paths if path.is_dir()}
        self._found: dict[Path, list[tuple[str | None, Path]]] = {path: [] for path in paths}
        #: Why the last scan could not read a path.
        self.problems: dict[Path, str] = {}

    def scan(self) -> list[tuple[str, Path]]:
        """Returns each model's name, and its file or folder. Two models may have the same name."""
        self.problems = {}
        for path in self._found:
            try:
                found = list(_models_at(path))
                if path in self._folders:
                    path.stat()  # It may have gone before the scan, or during it.
                self._found[path] = found
            except OSError as error:
                self.problems[path] = error.strerror or str(error)
        models = [model for found in self._found.values() for model in found]
        others = [(name, path) for name, path in models if name is not None]
        named = _with_names_for_possible_models([*self.named.items(), *others])
        stored = [path for name, path in models if name is None]
        return named + self._archives.name(stored, {name for name, _ in named})


def find_models(
    paths: Sequence[Path], named: Mapping[str, Path] | None = None
) -> list[tuple[str, Path]]:
    """Scans once. Raises :class:`LoadError` for a path that cannot be read."""
    scanner = Scanner(paths, named)
    found = scanner.scan()
    for path, problem in scanner.problems.items():
        raise LoadError(f"cannot read '{path}': {problem}")
    return found


def _models_at(path: Path) -> Iterator[tuple[str | None, Path]]:
    """The name is empty for a file that only may be a model, and ``None`` for an archive."""
    if is_archive(path):
        yield None, path
    elif not path.is_dir():
        yield path.stem, path
    elif manifest := manifest_in(path):
        try:
            yield read_manifest(path, manifest, name=str)["name"], path
        except LoadError:  # Loading the folder will report the error.
            yield absolute(path).name, path
    elif _is_model_folder(path):
        yield absolute(path).name, absolute(path)
    else:
        for entry in sorted(path.iterdir()):
            if not entry.name.startswith("."):
                yield from ((name, entry) for name in _name_of_entry(entry))


def _name_of_entry(entry: Path) -> Iterator[str | None]:
    """Yields nothing if it is no model."""
    try:
        if is_archive(entry):
            yield None
        elif entry.suffix.lower() in _MODEL_SUFFIXES and entry.is_file():
            yield entry.stem
        elif entry.suffix.lower() in _POSSIBLE_SUFFIXES and entry.is_file():
            yield ""
        elif _is_model_folder(entry) or manifest_in(entry):
            yield entry.name
    except OSError:  # Such as lost+found. Loading it will report the error.
        yield entry.name


def _with_names_for_possible_models(found: list[tuple[str, Path]]) -> list[tuple[str, Path]]:
    """A checkpoint often lies beside the model made from it, and must not take its name."""
    claims = Counter(name or path.stem for name, path in found)
    possible = [path for name, path in found if not name]
    return [
        *((name, path) for name, path in found if name),
        *((path.stem if claims[path.stem] == 1 else path.name, path) for path in possible),
    ]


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


def inside(name: str, setting: str) -> str:
    """Returns a setting's file name, unless it leads out of the model's folder."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise LoadError(f"{setting} is '{name}'; it must lie inside the model's folder")
    return name


def model_file(folder: Path, names: Sequence[str]) -> Path:
    """Finds the model's file in the folder of one version: the first of ``names`` that exists."""
    for name in names:
        path = folder / name
        if path.exists():
            return path / "model.onnx" if path.is_dir() else path
    raise LoadError(f"'{folder}' has no {' or '.join(names[:2])}")
