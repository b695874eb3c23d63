"""Adapts a function from requests to responses to ASGI's events."""

import asyncio
import functools
import ipaddress
import json
from collections.abc import Awaitable, Callable, MutableMapping
from concurrent.futures import Future
from typing import Any
from urllib.parse import quote

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Scope]]
Send = Callable[[Scope], Awaitable[None]]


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
    max_bytes: int,
) -> None:
    body, more = bytearray(), True
    while more:
        event = await receive()
        if event["type"] != "http.request":
            return
        body += event.get("body", b"")
        more = event.get("more_body", False)
        if len(body) > max_bytes:
            error = {"error": f"the body is over the limit of {max_bytes} bytes; send less"}
            await _reply(
                send, 413, {"Content-Type": "application/json"}, json.dumps(error).encode()
            )
            return

    # The path includes the prefix at which the application is mounted.
    target = quote(scope["path"].removeprefix(scope.get("root_path", "")), errors="replace")
    headers = {name.decode("latin-1"): value for name, value in scope["headers"]}
    loopback = is_loopback((scope.get("server") or [""])[0])
    pending = handle(scope["method"], target, headers, bytes(body), loopback=loopback)
    response = asyncio.wrap_future(pending)
    gone = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([response, gone], return_when=asyncio.FIRST_COMPLETED)
        if response.done() or gone.result()["type"] != "http.disconnect":
            await _reply(send, *await response)
    finally:
        gone.cancel()
        response.cancel()


async def _reply(send: Send, status: int, headers: dict[str, str], body: bytes) -> None:
    fields = headers | {"Content-Length": str(len(body))}
    encoded = [(name.lower().encode(), value.encode()) for name, value in fields.items()]
    await send({"type": "http.response.start", "status": status, "headers": encoded})
    await send({"type": "http.response.body", "body": body})
