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
    """Turns one path, or an iterable of paths, into a list."""
    return [Path(given)] if isinstance(given, str | os.PathLike) else list(map(Path, given))


@contextmanager
def reading(sources: Iterable[StrPath]) -> Iterator[None]:
    """Protects ``sources`` from every writer in this block. Use it when the caller reads files
    itself, such as inputs, and passes only their contents to a writer."""
    token = _being_read.set(_all_sources(sources))
    try:
        yield
    finally:
        _being_read.reset(token)


def refuse_replacing(path: StrPath, sources: Iterable[StrPath] = ()) -> None:
    """Raises if ``path`` is a source or part of one. Call it before slow work, to fail early."""
    if not os.path.exists(path):  # noqa: PTH110  Path.exists can raise.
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

    Any other file that the block writes beside it, such as ONNX external data, is moved too.

    Args:
        sources: The models and other files that the result is made from.
    """
    sources = _all_sources(sources)
    with _explain_write_errors(path):
        target = Path(path).resolve()
        _check_file(path, sources)
        with scratch_folder(target.parent) as folder:
            (main := folder / ".new").touch()  # Hidden, so that a server does not notice it.
            yield main
            companions = sorted(set(folder.iterdir()) - {main})
            moves = [*((file, target.with_name(file.name)) for file in companions), (main, target)]
            for file, place in moves:
                _check_file(place, sources)
                _flush_and_set_mode(file, target, [*sources, place])
            # Move the old files away first, so that no reader sees an old model with new data.
            old = [place for _, place in reversed(moves)] if companions else []
            _replace(old, moves)


@contextmanager
def atomic_folder(
    path: StrPath, manifest: str, model: StrPath, sources: Iterable[StrPath] = ()
) -> Iterator[Path]:
    """Yields a folder that takes the place of ``path`` if the block succeeds.

    ``path`` may be an empty folder, or a folder that holds only a ``manifest`` for the same
    ``model`` and the files that it lists. If ``model`` is inside that folder, as its
    ``original.pt``, the block must copy it.
    """
    model, others = Path(model), _all_sources(sources)

    def check_old_files() -> list[Path]:
        files = list(target.iterdir()) if target.exists() else []
        folders.require_replaceable(Path(path), manifest, model, [file.name for file in files])
        kept = folders.is_original_of(target, model)
        for file in files:
            refuse_replacing(file, others if kept else [model, *others])
        return files

    with _explain_write_errors(path):
        target = Path(path).resolve()
        check_old_files()
        target.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(target.parent) as folder:
            (new := folder / target.name).mkdir()
            yield new
            old = check_old_files()
            files = sorted(new.iterdir(), key=lambda file: file.name == manifest)
            for file in files:
                _flush_and_set_mode(file, target / file.name, [model, *others, *old])
            if target.exists() and not old:
                # Keep the empty folder, which may be a shell's working directory. The manifest
                # moves in last, so readers never see half a model.
                _replace([], [(file, target / file.name) for file in files])
            else:
                _flush_and_set_mode(new, target, [model, *others])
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
def _explain_write_errors(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = "free some space, or write it elsewhere" if full else "check its folder"
        raise Error(f"cannot write '{path}': {error.strerror or error}; {fix}") from error


def _flush_and_set_mode(new: Path, replaced: Path, sources: Iterable[Path]) -> None:
    """Flushes a file or a folder to the disk, and gives it its final permissions."""
    descriptor = os.open(new, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    like = replaced if replaced.exists() else new
    with suppress(OSError):  # If this fails, the mask below removes the group's permissions.
        os.chown(new, -1, like.stat().st_gid)
    mode = stat.S_IMODE(like.stat().st_mode)
    for source in filter(Path.exists, (like, *sources)):
        mode &= _permitted_by(source.stat(), new.stat().st_gid)
    if mode != stat.S_IMODE(new.stat().st_mode):
        new.chmod(mode)


def _permitted_by(source: os.stat_result, group: int) -> int:
    """A mode mask that denies a file owned by ``group`` to users who cannot read ``source``."""
    others = bool(source.st_mode & stat.S_IROTH)
    members = bool(source.st_mode & stat.S_IRGRP) and (others or source.st_gid == group)
    return ~((0 if members else stat.S_IRWXG) | (0 if others else stat.S_IRWXO))


def _replace(old: Sequence[Path], moves: Sequence[tuple[Path, Path]]) -> None:
    """Moves ``old`` to a backup folder and makes the moves. A failure rolls everything back."""
    old = [path for path in old if os.path.lexists(path)]
    # The backup is outside the scratch folder, which is removed even if the rollback fails.
    backup = moves[0][1].with_name(f".jitney-{secrets.token_hex(6)}.old")
    done: list[tuple[Path, Path]] = []
    with uninterrupted():
        if old:
            backup.mkdir(stat.S_IRWXU)
        try:
            for origin, place in [*((path, backup / path.name) for path in old), *moves]:
                _move(origin, place)
                done.append((origin, place))
        except BaseException as failure:
            try:
                for origin, place in reversed(done):
                    shutil.move(place, origin)
            except OSError:
                raise Error(
                    f"cannot replace '{moves[-1][1]}' ({failure}), nor put the old files back; "
                    f"they are in '{backup}'"
                ) from failure
            shutil.rmtree(backup, ignore_errors=True)
            raise
        shutil.rmtree(backup, ignore_errors=True)


def _move(origin: Path, place: Path) -> None:
    try:
        origin.replace(place)
    except OSError as error:
        if error.errno != errno.EXDEV or origin.is_dir():
            raise
        shutil.move(origin, place)  # The target folder is a mount point.
