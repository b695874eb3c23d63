"""Reads TorchServe's archives: a zip file, a ``.tar.gz`` with one top folder, or a plain folder."""

import gzip
import json
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from jitney.common.walking import files_under, is_hidden
from jitney.errors import LoadError

MANIFEST = "MAR-INF/MANIFEST.json"
DEFAULT_MAX_BYTES = 8 << 30
_MAX_FILES = 100_000
_MAX_TEXT_BYTES = 1 << 20
_TAR_SUFFIXES = (".tar.gz", ".tgz")
_DAMAGE = (
    *(zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error),
    *(EOFError, NotImplementedError, RuntimeError, ValueError, OverflowError),
)


class _Member(NamedTuple):
    name: str
    size: int
    #: ``None`` for a link or a device.
    open: Callable[[], IO[Any] | None] | None


def is_archive(path: Path) -> bool:
    """Whether it has an archive's form. Only reading tells whether a ``.tar.gz`` is one."""
    if path.is_dir():
        return (path / MANIFEST).is_file()
    return path.name.lower().endswith((".mar", *_TAR_SUFFIXES))


def read_manifest(path: Path) -> dict[str, Any]:
    """Raises :class:`LoadError`."""
    if path.is_dir():
        with (path / MANIFEST).open("rb") as file:
            return _parse_manifest(file)
    with _members(path, DEFAULT_MAX_BYTES) as members:
        for name, _, open_member in members:
            if _is_manifest(name) and open_member and (stream := open_member()):
                return _parse_manifest(stream)
    raise LoadError(f"'{path}' has no {MANIFEST}, so it is not a TorchServe archive")


def unpack(path: Path, folder: Path, max_bytes: int) -> Path:
    """Writes only plain files, and only into the empty ``folder``. Returns the folder that holds
    the model's files. Raises :class:`LoadError`."""
    top = None
    with _members(path, max_bytes) as members:
        for name, _, open_member in members:
            parts = PurePosixPath(name.replace("\\", "/")).parts
            if not parts or parts[0].startswith("/") or ".." in parts:
                raise LoadError(f"'{path}' holds {name!r}, which lies outside the archive")
            if not open_member or not (source := open_member()):
                raise LoadError(f"'{path}' holds {name!r}, which is a link or a device")
            target = folder.joinpath(*parts)
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                with source, target.open("wb") as file:
                    shutil.copyfileobj(source, file, _MAX_TEXT_BYTES)
            except (FileExistsError, IsADirectoryError, NotADirectoryError):
                raise LoadError(f"'{path}' holds {name!r} as both a file and a folder") from None
            if top is None and _is_manifest(name):
                top = target.parents[1]
    if top is None:
        raise LoadError(f"'{path}' has no {MANIFEST}, so it is not a TorchServe archive")
    return top


def _is_manifest(name: str) -> bool:
    parts = PurePosixPath(name.replace("\\", "/")).parts
    return len(parts) <= 3 and "/".join(parts[-2:]) == MANIFEST and not is_hidden(parts[0])


def _parse_manifest(file: IO[bytes]) -> dict[str, Any]:
    try:
        manifest = json.loads(file.read(_MAX_TEXT_BYTES))
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{MANIFEST} is not valid JSON of at most 1 MiB: {error}") from None
    model = manifest.get("model") if isinstance(manifest, dict) else None
    if not isinstance(model, dict):
        raise LoadError(f"{MANIFEST} has no object 'model'")
    for key in ("modelName", "handler", "serializedFile", "modelFile", "configFile"):
        is_missing = not model.get(key) and key in ("modelName", "handler")
        if is_missing or not isinstance(model.get(key) or "", str):
            raise LoadError(f"{MANIFEST} needs a text as the model's '{key}'")
    return manifest


@contextmanager
def _members(path: Path, max_bytes: int) -> Iterator[Iterator[_Member]]:
    """Yields the files in order, and stops before the one that would pass a limit."""

    def limited(members: Iterator[_Member | None]) -> Iterator[_Member]:
        total = 0
        for count, member in enumerate(members):
            total += max(member.size, 0) if member else 0
            if count >= _MAX_FILES:
                raise LoadError(f"'{path}' holds more than {_MAX_FILES} files")
            if total > max_bytes:
                raise LoadError(
                    f"'{path}' unpacks to more than {max_bytes >> 20} MiB; raise --max-archive-mb"
                )
            if member:
                yield member

    try:
        if path.is_dir():
            yield limited(_in_folder(path))
        elif path.name.lower().endswith(_TAR_SUFFIXES):
            with _BoundedReads(path) as stream, tarfile.TarFile(fileobj=stream) as tar:
                yield limited(_in_tar(tar, stream))
        else:
            with zipfile.ZipFile(path) as archive:
                yield limited(_in_zip(archive))
    except LoadError:
        raise
    except _DAMAGE as error:
        raise LoadError(f"'{path}' is damaged, incomplete or not an archive: {error}") from None


class _BoundedReads(gzip.GzipFile):
    """``tarfile`` would read a header into memory, whatever size that claims."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= 2 * _MAX_TEXT_BYTES:
            raise ValueError("a header is too large")
        return super().read(size)


def _in_folder(folder: Path) -> Iterator[_Member | None]:
    for file in files_under(folder):
        size, opener = (
            (file.stat().st_size, partial(file.open, "rb")) if file.is_file() else (0, None)
        )
        yield _Member(str(file.relative_to(folder)), size, opener)


def _in_tar(tar: tarfile.TarFile, stream: gzip.GzipFile) -> Iterator[_Member | None]:
    for entry in tar:
        opener = partial(tar.extractfile, entry) if entry.isfile() else None
        yield None if entry.isdir() else _Member(entry.name, entry.size, opener)
    # gzip's checksum is at the very end, and tarfile takes a damaged header for the last.
    if stream.read(_MAX_TEXT_BYTES).strip(b"\0") or stream.read(1):
        raise ValueError("it has data after its last file")


def _in_zip(archive: zipfile.ZipFile) -> Iterator[_Member | None]:
    for entry in archive.infolist():
        is_link = stat.S_ISLNK(entry.external_attr >> 16)
        if entry.header_offset < 0:
            raise ValueError("a file lies before its start")
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            # zipfile would expand any amount of those in memory.
            raise ValueError("it uses another compression than deflate")
        opener = None if is_link else partial(archive.open, entry)
        yield (
            None
            if entry.filename.endswith("/")
            else _Member(entry.filename, entry.file_size, opener)
        )
