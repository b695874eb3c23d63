"""Stops workers that call into Python before their owner is collected or the interpreter exits."""

import threading
import weakref
from collections.abc import Callable


def closer(owner: object, close: Callable[[], object]) -> Callable[[], object]:
    """Returns a function that calls ``close`` once. ``close`` must not refer to ``owner``."""

    def run() -> None:
        # A callback or the garbage collector may run this on a worker, which cannot wait for
        # itself. Python names the threads that it did not start "Dummy-N".
        if threading.current_thread().name.startswith("Dummy-"):
            threading.Thread(target=close, name="jitney-close", daemon=False).start()
        else:
            close()

    return weakref.finalize(owner, run)
