"""Gives uvicorn's connections the limits that jitney's own server has on a request's headers."""

import asyncio
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from jitney.serving.responses import refusal

_MAX_HEADER_BYTES = 16 << 10
_LINGER_SECONDS = 5


def limited_protocol(timeout: float) -> type[asyncio.Protocol]:
    """Headers must arrive within ``timeout`` seconds of the connection or of their first byte."""

    class Limited(HttpToolsProtocol):
        #: How much of the headers has arrived, or ``None`` while a body does.
        _header_bytes: int | None = 0
        _timer: asyncio.TimerHandle | None = None
        _has_refused = False

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._start_timer()

        def connection_lost(self, exc: Exception | None) -> None:
            self._stop_timer()
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            while data and self._header_bytes is not None and not self._has_refused:
                room = _MAX_HEADER_BYTES - self._header_bytes
                if room == 0:
                    self._refuse(431, "the headers are over the limit of 16 KiB")
                    return
                part, data = data[:room], data[room:]
                self._header_bytes += len(part)
                super().data_received(part)
            if data and not self._has_refused:
                super().data_received(data)
            if self._header_bytes and self._timer is None:
                self._start_timer()

        def on_headers_complete(self) -> None:
            self._header_bytes = None
            self._stop_timer()
            super().on_headers_complete()

        def on_message_complete(self) -> None:
            self._header_bytes = 0
            super().on_message_complete()

        def _start_timer(self) -> None:
            late = "the request took too long to arrive; send it faster, or raise --io-timeout"
            self._timer = self.loop.call_later(timeout, self._refuse, 408, late)

        def _stop_timer(self) -> None:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None

        def _refuse(self, status: int, message: str) -> None:
            self._has_refused = True
            self._stop_timer()
            body = refusal(status, message).body
            head = (
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nConnection: close\r\n"
                f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
            # Closing on unread data would reset the connection, and lose the reply.
            self.transport.write_eof()
            self._timer = self.loop.call_later(_LINGER_SECONDS, self.transport.close)

    return Limited
