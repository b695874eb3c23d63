"""Started by the server, with the server's process id as the only argument."""

import ctypes
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

_PR_SET_PDEATHSIG = 1
_FIRST_FOREIGN_DESCRIPTOR = 6


def _tie_to_server(server: int) -> None:
    os.closerange(_FIRST_FOREIGN_DESCRIPTOR, os.sysconf("SC_OPEN_MAX"))  # The server's sockets.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != server:
        sys.exit("the server has ended")
    # When memory runs out, the kernel then kills this process before the server.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    # systemd sends SIGTERM to every process, but accepted requests must still be answered.
    signal.signal(signal.SIGTERM, lambda *_: None)


def _open_backend(setup: dict[str, Any]) -> Any:
    if setup["backend"] == "triton":
        from jitney_worker.triton.backend import TritonBackend

        return TritonBackend(setup)
    from jitney_worker.torchserve.backend import TorchServeBackend

    return TorchServeBackend(setup)


def main() -> None:
    _tie_to_server(int(sys.argv.pop()))
    from jitney_worker import channel, events

    server = channel.connect()
    _, setup = server.receive()
    events.begin(quotes_clients=setup["quotes_clients"])
    try:
        backend = _open_backend(setup)
    except Exception as error:
        server.finish({"error": events.describe_load_error(error)})
        return
    order, content = server.finish(backend.greeting)
    while order != "finalize":
        if order == "is_ready":
            order, content = server.finish(backend.is_ready())
            continue
        try:
            answer: dict[str, Any] = {"responses": backend.execute(content)}
        except MemoryError:
            failure = {"status": backend.NO_MEMORY, "error": "the model ran out of memory"}
            answer = {"responses": [failure] * len(content), "is_out_of_memory": True}
        order, content = server.finish(answer)
    try:
        backend.finalize()
    except Exception as error:
        events.log_exception("finalize()", error)
    server.finish(True)


if __name__ == "__main__":
    main()
