from collections.abc import Mapping
from typing import Self

from jitney._native import native
from jitney.errors import Error
from jitney.model import Model


class Server:
    """Serves from the moment it is made, on threads that never enter Python.

    Args:
        models: By the name that their routes use.
        port: 0 asks the system for a free one.
        workers: Requests that run at once; they share the thread budget equally. By default one
            per model, within that budget.
        max_queue_requests: Waiting requests past this get 503.
        max_body_bytes: Larger requests get 413.
        timeout: Seconds for a request to arrive or a reply to leave. It also ends idle connections.
    """

    def __init__(
        self,
        models: Mapping[str, Model],
        host: str = "127.0.0.1",
        port: int = 8000,
        *,
        workers: int | None = None,
        max_queue_requests: int = 1024,
        max_body_bytes: int = 64 << 20,
        timeout: float = 60.0,
    ) -> None:
        for name, model in models.items():
            if not isinstance(model, Model):
                raise Error(f"'{name}' is a {type(model).__name__}; pass what jitney.load returns")
        if min(max_queue_requests, max_body_bytes, timeout) <= 0:
            raise Error("max_queue_requests, max_body_bytes and timeout must be positive")
        handles = {name: model._handle for name, model in models.items()}
        self._server = native.Server(
            handles, host, port, workers, max_queue_requests, max_body_bytes, int(timeout * 1000)
        )

    @property
    def port(self) -> int:
        return self._server.port()

    @property
    def url(self) -> str:
        return self._server.url()

    def stop(self) -> None:
        """Stops listening, answers the requests that were accepted, and closes every connection."""
        self._server.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
