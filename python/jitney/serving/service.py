"""The Open Inference Protocol as a function from a request to a response, and as an ASGI app."""

import asyncio
import functools
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from jitney._native import native
from jitney.errors import Error
from jitney.model import Model, require_model
from jitney.model.signature import ValueSpec
from jitney.serving import asgi
from jitney.serving.closing import closer
from jitney.serving.options import Options, QueueOptions


class Response(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


class Deployed(NamedTuple):
    batches: bool
    #: Why requests are merged into batches, or why they are not.
    reason: str


class Handler(Protocol):
    """The part of :class:`Service` that a front end, such as the gRPC server, needs."""

    options: Options

    def handle(
        self, method: str, target: str, headers: Mapping[str, str | bytes], body: bytes = b""
    ) -> Future[Response]: ...


class Service:
    """Holds models by name and version, and the workers that they share.

    To serve it from FastAPI or Starlette, mount it: ``app.mount("/", Service({"m": model}))``.

    Args:
        control: Loads (``True``) or unloads a model by name. If unset, clients cannot.
        options: The fields of :class:`Options`.
    """

    def __init__(
        self,
        models: Mapping[str, Model] | None = None,
        *,
        control: Callable[[str, bool], None] | None = None,
        **options: Any,
    ) -> None:
        self.options = Options.of(options)
        decode = functools.partial(_decode, self.options.max_image_pixels)
        by_bytes = None if control is None else functools.partial(_control, control)
        self._service = native.Service(self.options, decode, by_bytes)
        self._stop = closer(self, self._service.stop)
        for name, model in (models or {}).items():
            self.deploy(name, model)

    def deploy(
        self,
        name: str,
        model: Model,
        version: int = 1,
        queue: QueueOptions | None = None,
        config: str | None = None,
    ) -> Deployed:
        """Warms the model up, and then serves it in place of any model with that name and version.
        Requests and sequences in progress finish on the old model. If this raises, nothing has
        changed.

        Args:
            queue: Overrides the service's queue settings for this model.
            config: JSON for the config route. By default it is made from the signature.
        """
        handle = require_model(model, f"'{name}'")._handle
        if not isinstance(name, str) or not 0 <= version < 2**63:
            raise Error(f"cannot serve {name!r} as version {version}; give a string and a number")
        text = name.encode(errors="surrogateescape")
        return Deployed(*self._service.deploy(text, handle, version, queue or self.options, config))

    def retire(self, name: str, version: int | None = None) -> None:
        """Stops serving one version of a model or, by default, all its versions."""
        self._service.retire(name, version)

    def set_problem(self, name: str, problem: str | None) -> None:
        """Records why a model's file is not served, for the repository index. ``None`` clears
        it."""
        self._service.set_problem(_printable(name), problem and _printable(problem))

    def set_ready(self, ready: bool) -> None:
        """Sets what the readiness routes report. Inference is not affected."""
        self._service.set_ready(ready)

    def log(self, level: str, message: str, model: str = "") -> None:
        self._service.log(level, _printable(message), _printable(model))

    @property
    def threads_per_worker(self) -> int:
        return self._service.threads_per_worker()

    def handle(
        self,
        method: str,
        target: str,
        headers: Mapping[str, str | bytes],
        body: bytes = b"",
        *,
        loopback: bool = False,
    ) -> Future[Response]:
        """Handles one request. Header names must be in lower case. Cancelling the future drops a
        request that is still waiting.

        Args:
            loopback: The request came to a loopback address, so a foreign ``Host`` gets 403.
        """
        future: Future[Response] = Future()
        cancellation = native.Cancellation()
        future.add_done_callback(lambda _: cancellation.cancel())

        def finish(*response: Any) -> None:
            if future.set_running_or_notify_cancel():
                future.set_result(Response(*response))

        self._service.handle(method, target, headers, body, loopback, cancellation, finish)
        return future

    def check_access(
        self,
        method: str,
        target: str,
        headers: Mapping[str, str | bytes],
        *,
        loopback: bool = False,
    ) -> Response | None:
        """For a gateway that forwards requests to other services. Returns the response to a CORS
        preflight or to a request that is refused for its ``Origin``, ``Host`` or API key, and
        ``None`` if the request may be forwarded. The arguments are those of :meth:`handle`."""
        fields = self._service.check_access(method, target, headers, loopback)
        return None if fields is None else Response(*fields)

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        if scope["type"] == "lifespan":
            await asgi.run_lifespan(receive, send, lambda: asyncio.to_thread(self.stop))
        elif scope["type"] == "http":
            await asgi.answer(scope, receive, send, self.handle, self.options.max_body_bytes)

    def stop(self) -> None:
        """Turns readiness off, refuses new requests, and waits for the accepted ones."""
        self._stop()


def _decode(max_pixels: int, data: bytes, spec: dict[str, Any]) -> Any:
    from jitney.model.formats.images import (
        decode_for,  # Most programs never need Pillow, which it imports.
    )

    return decode_for(data, ValueSpec(**spec), max_pixels)


def _control(control: Callable[[str, bool], None], name: bytes, load: bool) -> None:
    control(name.decode(errors="replace"), load)


def _printable(text: str) -> str:
    """Escapes what UTF-8 cannot encode, such as the undecodable bytes of a path."""
    return text.encode(errors="backslashreplace").decode()
