"""Writes files so that a failure leaves the old one whole."""

import hashlib
import os
import secrets
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jitney.errors import Error
from jitney.folders import read_manifest


@contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a temporary path, whose file replaces ``path`` if the block succeeds."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise Error(f"cannot write '{path}': it is a folder or a device; give a file's name")
    temporary = target.with_name(f".jitney-{secrets.token_hex(6)}.tmp")
    try:
        temporary.touch(exist_ok=False)
        yield temporary
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        raise Error(f"cannot write '{path}': {error.strerror}; check its folder") from error
    finally:
        if temporary.parent.is_dir():
            temporary.unlink(missing_ok=True)


@contextmanager
def atomic_files(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a folder to write ``path`` in, with any files that it refers to. If the block succeeds
    they all move beside ``path``."""
    target = Path(path).resolve()
    with (
        atomic_path(path) as main,
        tempfile.TemporaryDirectory(".tmp", ".jitney-", main.parent) as name,
    ):
        yield Path(name)
        (Path(name) / target.name).replace(main)
        for companion in Path(name).iterdir():
            with companion.open("rb") as file:
                os.fsync(file.fileno())
            # The old file must never be seen with the new one's companions.
            if (target.parent / companion.name).exists():
                target.unlink(missing_ok=True)
            companion.replace(target.parent / companion.name)


@contextmanager
def atomic_folder(path: str | os.PathLike[str], manifest: str) -> Iterator[Path]:
    """Yields a folder that takes the place of ``path`` if the block succeeds. That may be an empty
    folder, or one with only a ``manifest`` and the files that it lists."""
    target = Path(path).resolve()

    def present() -> set[str]:
        names = {entry.name for entry in target.iterdir()} if target.exists() else set()
        own = read_manifest(target, manifest, files=list)["files"] if manifest in names else []
        if others := sorted(names - {manifest, *own}):
            raise Error(f"'{path}' holds other files, such as '{others[0]}'; give a new folder")
        return names

    try:
        present()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".tmp", ".jitney-", target.parent) as name:
            (new := Path(name) / "new").mkdir()
            yield new
            for file in new.iterdir():
                with file.open("rb") as written:
                    os.fsync(written.fileno())
            if present():
                target.replace(Path(name) / "old")
            if not target.exists():
                new.replace(target)
                return
            # It may be someone's working folder. Without its manifest it is not yet a model.
            for file in sorted(new.iterdir(), key=lambda file: file.name == manifest):
                shutil.move(file, target / file.name)
    except OSError as error:
        raise Error(f"cannot write '{path}': {error.strerror}; check its folder") from error


def extra_files(path: str | os.PathLike[str]) -> dict[str, bytes]:
    with zipfile.ZipFile(path) as archive:
        names = {name: name.split("/", 2) for name in archive.namelist()}
        return {
            parts[2]: archive.read(name)
            for name, parts in names.items()
            if len(parts) == 3 and parts[1] == "extra" and parts[2]
        }


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
