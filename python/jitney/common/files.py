"""Every file that jitney writes for a user goes through here, under three rules.

1. A writer never replaces a file that it reads, under any of that file's names.
2. A failure leaves the old files whole, and nothing else behind.
3. A result is open to no more users than the files it was made from, or the one that it replaces.
"""

import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from jitney.common import folders
from jitney.common.scratch import scratch_folder, uninterrupted
from jitney.errors import Error

StrPath = str | os.PathLike[str]

_being_read: ContextVar[tuple[Path, ...]] = ContextVar("being_read", default=())


def paths(given: StrPath | Iterable[StrPath]) -> list[Path]:
    """One path or several, as a list that can be gone through twice."""
    return [Path(given)] if isinstance(given, str | os.PathLike) else list(map(Path, given))


@contextmanager
def reading(sources: Iterable[StrPath]) -> Iterator[None]:
    """Adds to the sources of every writer in this block. It is for a caller that reads files
    itself, such as inputs, and hands their contents to a writer."""
    token = _being_read.set(_all_sources(sources))
    try:
        yield
    finally:
        _being_read.reset(token)


def refuse_replacing(path: StrPath, sources: Iterable[StrPath] = ()) -> None:
    """Raises if ``path`` is a source or part of one. Call it before slow work, to fail early."""
    if not os.path.exists(path):  # noqa: PTH110  Unlike Path's, it never raises.
        return
    for source in _all_sources(sources):
        for part in _parts_of(source):
            if part.exists() and part.samefile(path):
                raise Error(
                    f"cannot write '{path}': that would replace '{part}', which is being read; "
                    "give the result another name"
                )


@contextmanager
def atomic_path(path: StrPath, sources: Iterable[StrPath] = ()) -> Iterator[Path]:
    """Yields a temporary path, whose file replaces ``path`` if the block succeeds.

    Any other file that the block writes beside it moves along, as an ONNX file's data must.

    Args:
        sources: The models and other files that the result is made from.
    """
    sources = _all_sources(sources)
    with _explaining(path):
        target = Path(path).resolve()
        _check_file(path, sources)
        with scratch_folder(target.parent) as folder:
            (main := folder / ".new").touch()  # Hidden, so that a server does not notice it.
            yield main
            companions = sorted(set(folder.iterdir()) - {main})
            moves = [*((file, target.with_name(file.name)) for file in companions), (main, target)]
            for file, place in moves:
                _check_file(place, sources)
                _finish(file, target, [*sources, place])
            # The old file must never be seen with the new one's companions.
            old = [place for _, place in reversed(moves)] if companions else []
            _replace(old, moves)


@contextmanager
def atomic_folder(
    path: StrPath, manifest: str, model: StrPath, sources: Iterable[StrPath] = ()
) -> Iterator[Path]:
    """Yields a folder that takes the place of ``path`` if the block succeeds.

    ``path`` may be an empty folder, or one that holds only a ``manifest`` of the same ``model`` and
    the files that it lists. If ``model`` is that folder's own original, the block must copy it.
    """
    model, others = Path(model), _all_sources(sources)

    def present() -> list[Path]:
        files = list(target.iterdir()) if target.exists() else []
        folders.require_replaceable(Path(path), manifest, model, [file.name for file in files])
        kept = folders.is_original_of(target, model)
        for file in files:
            refuse_replacing(file, others if kept else [model, *others])
        return files

    with _explaining(path):
        target = Path(path).resolve()
        present()
        target.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(target.parent) as folder:
            (new := folder / target.name).mkdir()
            yield new
            old = present()
            files = sorted(new.iterdir(), key=lambda file: file.name == manifest)
            for file in files:
                _finish(file, target / file.name, [model, *others, *old])
            if target.exists() and not old:
                # It may be someone's working folder. Without its manifest it is not yet a model.
                _replace([], [(file, target / file.name) for file in files])
            else:
                _finish(new, target, [model, *others])
                _replace([target], [(new, target)])


def _all_sources(sources: Iterable[StrPath]) -> tuple[Path, ...]:
    return (*_being_read.get(), *map(Path, sources))


def _parts_of(source: Path) -> Iterator[Path]:
    """The files that loading ``source`` may read."""
    for file in (source, *folders.files_in(source)):
        yield file
        yield from _external_data_of(file)


def _external_data_of(path: Path) -> list[Path]:
    """The files that hold an ONNX file's weights. Empty for any other file."""
    if not path.is_file():
        return []
    with path.open("rb") as file:
        if file.read(1) != b"\x08":  # An ONNX model's first field is its IR version.
            return []
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError:
        return []
    tensors = onnx.external_data_helper._get_all_tensors(model)
    names = {e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}
    return [folder / name for folder in (path.parent, path.resolve().parent) for name in names]


def _check_file(path: StrPath, sources: Sequence[Path]) -> None:
    if Path(path).exists() and not Path(path).is_file():
        raise Error(f"cannot write '{path}': it is a folder or a device; give a file's name")
    refuse_replacing(path, sources)


@contextmanager
def _explaining(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = "free some space, or write it elsewhere" if full else "check its folder"
        raise Error(f"cannot write '{path}': {error.strerror or error}; {fix}") from error


def _finish(new: Path, replaced: Path, sources: Iterable[Path]) -> None:
    """Flushes a file or a folder to the disk, and gives it its final permissions."""
    descriptor = os.open(new, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    like = replaced if replaced.exists() else new
    with suppress(OSError):  # Then the old group's rights are not handed to the new group.
        os.chown(new, -1, like.stat().st_gid)
    mode = stat.S_IMODE(like.stat().st_mode)
    for source in filter(Path.exists, (like, *sources)):
        mode &= _permitted_by(source.stat(), new.stat().st_gid)
    if mode != stat.S_IMODE(new.stat().st_mode):
        new.chmod(mode)


def _permitted_by(source: os.stat_result, group: int) -> int:
    """A mask that closes a file of ``group`` to those who may not read ``source``."""
    others = bool(source.st_mode & stat.S_IROTH)
    members = bool(source.st_mode & stat.S_IRGRP) and (others or source.st_gid == group)
    return ~((0 if members else stat.S_IRWXG) | (0 if others else stat.S_IRWXO))


def _replace(old: Sequence[Path], moves: Sequence[tuple[Path, Path]]) -> None:
    """Sets ``old`` aside and makes the moves. After a failure, everything is put back."""
    old = [path for path in old if os.path.lexists(path)]
    # Not in the scratch folder, which is removed even if the old files cannot be put back.
    aside = moves[0][1].with_name(f".jitney-{secrets.token_hex(6)}.old")
    done: list[tuple[Path, Path]] = []
    with uninterrupted():
        if old:
            aside.mkdir(stat.S_IRWXU)
        try:
            for origin, place in [*((path, aside / path.name) for path in old), *moves]:
                _move(origin, place)
                done.append((origin, place))
        except BaseException as failure:
            try:
                for origin, place in reversed(done):
                    shutil.move(place, origin)
            except OSError:
                raise Error(
                    f"cannot replace '{moves[-1][1]}' ({failure}), nor put the old files back; "
                    f"they are in '{aside}'"
                ) from failure
            shutil.rmtree(aside, ignore_errors=True)
            raise
        shutil.rmtree(aside, ignore_errors=True)


def _move(origin: Path, place: Path) -> None:
    try:
        origin.replace(place)
    except OSError as error:
        if error.errno != errno.EXDEV or origin.is_dir():
            raise
        shutil.move(origin, place)  # Into an empty folder that is a mount point.
