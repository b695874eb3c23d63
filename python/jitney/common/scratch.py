"""Private temporary folders, which are also removed when a signal ends the process."""

import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

# By default these signals end Python without running ``finally`` blocks, unlike Ctrl-C.
_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


@dataclass
class _State:
    #: Each existing folder, and the id of the process that made it. A forked child must not remove
    #: its parent's folders.
    folders: dict[Path, int] = field(default_factory=dict)
    #: How many :func:`uninterrupted` blocks are running, and a signal that they have deferred.
    holds: int = 0
    pending: int | None = None


_state = _State()


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yields a hidden folder that only its owner can enter.

    SIGTERM and SIGHUP also remove the folder, unless the program has its own handler for them or
    this is not the main thread, where Python cannot set handlers.
    """
    taken = [n for n in _SIGNALS if _is_main_thread() and signal.getsignal(n) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, _clean_up_and_end)
    try:
        with uninterrupted():
            folder = Path(tempfile.mkdtemp(".tmp", ".jitney-", parent))
            _state.folders[folder] = os.getpid()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            del _state.folders[folder]
    finally:
        for number in taken:
            if signal.getsignal(number) is _clean_up_and_end:
                signal.signal(number, signal.SIG_DFL)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Within a :func:`scratch_folder`, defers SIGTERM and SIGHUP until this block has ended."""
    if not _is_main_thread():
        yield
        return
    _state.holds += 1
    try:
        yield
    finally:
        _state.holds -= 1
        if _state.pending is not None:
            _clean_up_and_end(_state.pending)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _clean_up_and_end(number: int, frame: object = None) -> None:
    # Raising an exception would not work: inside a model's call, it is reported as a model failure.
    if _state.holds:
        _state.pending = number
        return
    for folder, owner in list(_state.folders.items()):
        if owner == os.getpid():
            shutil.rmtree(folder, ignore_errors=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # A container's first process ignores signals that it does not handle.
