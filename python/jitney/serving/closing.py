"""Ends workers that call into Python before their owner goes, or the interpreter does."""

import threading
import weakref
from collections.abc import Callable


def closer(owner: object, close: Callable[[], object]) -> Callable[[], object]:
    """A function that calls ``close`` once. ``close`` must not refer to ``owner``."""

    def run() -> None:
        # A callback, or the garbage collector, may get here on a worker, which cannot wait for
        # itself. Python gives such a name to a thread that it did not start.
        if threading.current_thread().name.startswith("Dummy-"):
            threading.Thread(target=close, name="jitney-close", daemon=False).start()
        else:
            close()

    return weakref.finalize(owner, run)
