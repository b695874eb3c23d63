"""Listens for HTTP and gRPC."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Self

from jitney._native import native
from jitney.errors import Error
from jitney.model import Model
from jitney.serving.closing import closer
from jitney.serving.grpc import start_grpc
from jitney.serving.options import Options
from jitney.serving.service import Service


class Server:
    """Starts serving when it is constructed. The threads that read requests never enter Python.

    Args:
        models: Models by the name in their routes, or a :class:`Service` with its own settings.
        port: Pass 0 for any free port.
        options: The other fields of :class:`Options`.
    """

    def __init__(
        self,
        models: Mapping[str, Model] | Service,
        host: str = Options.host,
        port: int = Options.port,
        **options: Any,
    ) -> None:
        if isinstance(models, Service) and (
            options or (host, port) != (Options.host, Options.port)
        ):
            raise Error(
                "a Service has its own settings; give the host, the port and the rest to it"
            )
        if not isinstance(models, Service) and not models:
            raise Error("there is no model to serve; give at least one")
        #: Use this to deploy models while the server runs.
        self.service = (
            models
            if isinstance(models, Service)
            else Service(models, host=host, port=port, **options)
        )
        self.grpc_port: int | None = None
        with ExitStack() as stack:
            if self.service.options.grpc_port is not None:
                grpc = start_grpc(self.service)
                stack.callback(grpc.wait)
                stack.callback(grpc.close)
                self.grpc_port = grpc.port()
            self._server = native.Server(self.service._service)
            stack.callback(self._server.stop)
            if self.grpc_port is not None:
                stack.callback(grpc.wait)
                stack.callback(grpc.close)
            stack.callback(self.service._service.begin_shutdown)
            self._stop = closer(self, stack.pop_all().close)

    @property
    def port(self) -> int:
        return self._server.port()

    @property
    def url(self) -> str:
        return self._server.url()

    def stop(self) -> None:
        """Stops listening, answers the requests that were accepted, and closes every connection."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
