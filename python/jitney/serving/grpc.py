"""Starts the runtime's gRPC server, and answers the calls that it hands to Python."""

import functools
from collections.abc import Callable
from concurrent.futures import Future

from jitney._native import native
from jitney.serving.responses import Headers, Response, refusal
from jitney.serving.service import Service

#: Takes a request's method, target, headers and body, and a function that tells whether its client
#: has gone.
Forward = Callable[[str, str, Headers, bytes, Callable[[], bool]], Future[Response]]


def start_grpc(service: Service, gateway: Forward | None = None) -> "native.GrpcServer":
    """Listens on the service's ``grpc_port``. A ``gateway`` answers in place of the service."""
    from jitney.serving import grpc_management  # Its messages clash with those of KServe's client.

    send = gateway or (lambda *request: service.handle(*request[:4]))
    return native.GrpcServer(
        service._service,
        service.options.grpc_port or 0,
        functools.partial(_answer, functools.partial(grpc_management.call, send)),
        None if gateway is None else functools.partial(_answer, gateway),
    )


def _answer(
    forward: Forward,
    method: str,
    target: bytes,
    headers: Headers,
    body: bytes,
    is_gone: Callable[[], bool],
    reply: Callable[[int, bytes], None],
) -> None:
    def finish(get: Callable[[], Response]) -> None:
        try:
            response = get()
        except Exception as error:  # The server waits for a reply, whatever happens.
            response = refusal(500, f"the call failed ({type(error).__name__})")
        reply(response.status, response.body)

    try:
        future = forward(method, target.decode(errors="replace"), headers, body, is_gone)
    except Exception as error:
        future = Future()
        future.set_exception(error)
    future.add_done_callback(lambda done: finish(done.result))
