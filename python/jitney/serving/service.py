"""The Open Inference Protocol as a function from a request to a response, and as an ASGI app."""

import asyncio
import functools
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

from jitney._native import native
from jitney.errors import Error
from jitney.model import Model, require_model
from jitney.model.signature import Signature, ValueSpec
from jitney.serving import asgi
from jitney.serving.blueprint import Blueprint
from jitney.serving.closing import closer
from jitney.serving.options import Options, QueueOptions
from jitney.serving.responses import Response


class Deployed(NamedTuple):
    batches: bool
    #: Why requests are merged into batches, or why they are not.
    reason: str
    #: Of the model's files, if it was loaded from a repository.
    sha256: str = ""


class Service:
    """Holds models by name and version, and the workers that they share.

    To serve it from FastAPI or Starlette, mount it: ``app.mount("/", Service({"m": model}))``.

    Args:
        control: Loads (``True``) or unloads a model by name. If unset, clients cannot.
        load_on_demand: Deploys a model that :meth:`set_on_demand` has named, or sets its problem.
        register_archive: Registers a TorchServe archive if the name is empty, and otherwise scales
            that model. Takes the request's parameters, and returns the reply's status line.
        options: The fields of :class:`Options`.
    """

    def __init__(
        self,
        models: Mapping[str, Model] | None = None,
        *,
        control: Callable[[str, bool], None] | None = None,
        load_on_demand: Callable[[str], None] | None = None,
        register_archive: Callable[[str, dict[str, str]], str] | None = None,
        **options: Any,
    ) -> None:
        self.options = Options.of(options)
        decode = functools.partial(_decode, self.options.max_image_pixels)
        by_bytes = None if control is None else functools.partial(_control, control)
        register = register_archive and functools.partial(_register, register_archive)
        self._service = native.Service(self.options, decode, by_bytes, load_on_demand, register)
        self._stop = closer(self, self._service.stop)
        for name, model in (models or {}).items():
            self.deploy(name, model)

    def deploy(
        self,
        name: str,
        model: Model | Blueprint,
        version: int = 1,
        queue: QueueOptions | None = None,
        config: str | None = None,
        *,
        sha256: str = "",
    ) -> Deployed:
        """Warms the model up, and then serves it in place of any model with that name and version.
        Requests and sequences in progress finish on the old model. If this raises, nothing has
        changed. It does so for a model that answers only NaN where the one before it did not.

        Args:
            queue: Overrides the service's queue settings for this model.
            config: JSON for the config route. What it leaves out is made from the signature.
            sha256: Of the model's files, for the repository index.
        """
        if not isinstance(model, Blueprint):
            model = Blueprint("", Signature((), ()), model=require_model(model, f"'{name}'"))
        if not isinstance(name, str) or not 0 <= version < 2**63:
            raise Error(f"cannot serve {name!r} as version {version}; give a string and a number")
        text = name.encode(errors="surrogateescape")
        decision = self._service.deploy(text, model, version, queue or self.options, config, sha256)
        return Deployed(*decision, sha256)

    def retire(self, name: str, version: int | None = None) -> None:
        """Stops serving one version of a model or, by default, all its versions."""
        self._service.retire(_printable(name), version)

    def set_loading(self, name: str) -> None:
        """Lists a model as loading, until it is deployed or has its problem set."""
        self._service.set_loading(_printable(name))

    def set_on_demand(self, name: str, loads_on_demand: bool) -> None:
        """While such a model has no version, a request for it waits for ``load_on_demand``."""
        self._service.set_on_demand(_printable(name), loads_on_demand)

    def idle_seconds(self, name: str) -> float | None:
        """For how long a served model has had no request. ``None`` while it has one, or an open
        sequence."""
        idle = self._service.idle_time(_printable(name))
        return None if idle is None else idle.total_seconds()

    def set_problem(self, name: str, problem: str | None) -> None:
        """Records why a model's file is not served, for the repository index. ``None`` clears
        it."""
        self._service.set_problem(_printable(name), problem and _printable(problem))

    def set_ready(self, ready: bool) -> None:
        """The server reports that it is ready if this is true, it has a model, and it is not
        draining. Inference is not affected."""
        self._service.set_ready(ready)

    def drain(self) -> None:
        """Turns readiness off for good, and has each connection close after its next reply."""
        self._service.drain()

    def reserve(self) -> "native.Reservation":
        """An empty share of the memory budget, for what a front end holds itself."""
        return self._service.reserve()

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
        """Handles one request. Header names must be in lower case. Cancelling the future ends
        the request.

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
            await asgi.answer(scope, receive, send, self.handle, self.options, self.reserve())

    def stop(self) -> None:
        """Turns readiness off, refuses new requests, and waits for the accepted ones."""
        self._stop()


def _decode(
    max_pixels: int, data: bytes, spec: dict[str, Any], reserve: Callable[[int], None]
) -> Any:
    from jitney.model.formats.images import (
        decode_for,  # Most programs never need Pillow, which it imports.
    )

    return decode_for(data, ValueSpec(**spec), max_pixels, reserve)


def _control(control: Callable[[str, bool], None], name: bytes, load: bool) -> None:
    control(name.decode(errors="replace"), load)


def _register(
    register: Callable[[str, dict[str, str]], str], name: str, parameters: dict[bytes, bytes]
) -> str:
    texts = {k.decode(errors="replace"): v.decode(errors="replace") for k, v in parameters.items()}
    return _printable(register(name, texts))


def _printable(text: str) -> str:
    """Escapes what UTF-8 cannot encode, such as the undecodable bytes of a path."""
    return text.encode(errors="backslashreplace").decode()
