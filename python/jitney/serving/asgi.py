"""Adapts a function from requests to responses to ASGI's events."""

import asyncio
import functools
import ipaddress
from collections.abc import Awaitable, Callable, MutableMapping
from concurrent.futures import Future
from typing import Any
from urllib.parse import quote

from jitney._native import native
from jitney.serving.options import Options
from jitney.serving.responses import Response, refusal

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Scope]]
Send = Callable[[Scope], Awaitable[None]]

# A server applies back pressure only between the parts of a reply.
_PART_BYTES = 256 << 10


@functools.lru_cache(maxsize=64)
def is_loopback(address: str) -> bool:
    """Whether a socket's local address is loopback. It may also be a Unix socket's path."""
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return address == "localhost"
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


async def run_lifespan(receive: Receive, send: Send, stop: Callable[[], Awaitable[None]]) -> None:
    await receive()
    await send({"type": "lifespan.startup.complete"})
    await receive()
    await stop()
    await send({"type": "lifespan.shutdown.complete"})


async def answer(
    scope: Scope,
    receive: Receive,
    send: Send,
    handle: Callable[..., Future[Any] | asyncio.Future[Any]],
    options: Options,
    memory: "native.Reservation",
) -> None:
    """Reads a request, passes it to ``handle`` and sends the reply. ``memory`` counts both."""
    try:
        body = await _read_body(receive, options, memory)
        if isinstance(body, Response):
            await _reply(send, body.status, body.headers | {"Connection": "close"}, body.body)
        elif body is not None:
            memory.set(0)  # `handle` counts it from here on.
            pending = asyncio.wrap_future(_submit(scope, body, handle))
            del body
            if response := await _unless_client_leaves(pending, receive):
                memory.set(len(response.body))
                async with asyncio.timeout(options.timeout):
                    await _reply(send, *response)
    finally:
        memory.set(0)


async def _read_body(
    receive: Receive, options: Options, memory: "native.Reservation"
) -> bytes | Response | None:
    """Returns the body, a refusal, or ``None`` if the client has gone."""
    parts, size, more = [], 0, True
    try:
        async with asyncio.timeout(options.timeout):
            while more:
                event = await receive()
                if event["type"] != "http.request":
                    return None
                parts.append(event.get("body", b""))
                size, more = size + len(parts[-1]), event.get("more_body", False)
                if size > (limit := options.max_body_bytes):
                    advice = "send less, or raise --max-body-mb"
                    return refusal(413, f"the body is over the limit of {limit} bytes; {advice}")
                if not memory.try_resize(size):
                    return refusal(503, "too many large requests are arriving; try again shortly")
    except TimeoutError:
        advice = "send it faster, or raise --io-timeout"
        return refusal(408, f"the request took too long to arrive; {advice}")
    return b"".join(parts)


def _submit(
    scope: Scope, body: bytes, handle: Callable[..., Future[Any] | asyncio.Future[Any]]
) -> Future[Any] | asyncio.Future[Any]:
    # The path includes the prefix at which the application is mounted.
    target = quote(scope["path"].removeprefix(scope.get("root_path", "")), errors="replace")
    headers = {name.decode("latin-1"): value for name, value in scope["headers"]}
    loopback = is_loopback((scope.get("server") or [""])[0])
    return handle(scope["method"], target, headers, body, loopback=loopback)


async def _unless_client_leaves(
    response: asyncio.Future[Response], receive: Receive
) -> Response | None:
    gone: asyncio.Future[Any] = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([response, gone], return_when=asyncio.FIRST_COMPLETED)
        if response.done() or gone.result()["type"] != "http.disconnect":
            return await response
        return None
    finally:
        gone.cancel()
        response.cancel()


async def _reply(send: Send, status: int, headers: dict[str, str], body: bytes) -> None:
    fields = headers | {"Content-Length": str(len(body))}
    encoded = [(name.lower().encode(), value.encode()) for name, value in fields.items()]
    await send({"type": "http.response.start", "status": status, "headers": encoded})
    for start in range(0, len(body) or 1, _PART_BYTES):
        end = start + _PART_BYTES
        await send(
            {"type": "http.response.body", "body": body[start:end], "more_body": end < len(body)}
        )
