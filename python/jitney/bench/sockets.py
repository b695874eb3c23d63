"""An HTTP load generator. It encodes its request only once, so the client costs little."""

import asyncio
import select
import selectors
import time
from collections import deque
from collections.abc import Callable
from typing import Any
from urllib.parse import SplitResult

import httptools

from jitney.bench.measurement import MIN_CALLS, Timings
from jitney.errors import Error

_clock = time.perf_counter
_SATURATED_CPU_SHARE = 0.9
_MAX_QUOTED_BYTES = 200


class _Selector(selectors.EpollSelector):
    """epoll waits in whole milliseconds, which would send scheduled requests late."""

    def select(self, timeout: float | None = None) -> Any:
        if timeout is not None and 0 < timeout < 0.1:
            select.select([self.fileno()], [], [], timeout)
            timeout = 0
        return super().select(timeout)


class _Connection(asyncio.Protocol):
    def __init__(self, answered: Callable[["_Connection", str | None], None]) -> None:
        self._answered, self._parser = answered, httptools.HttpResponseParser(self)
        self._body = b""
        #: The scheduled time of the request in flight, if there is one.
        self.due: float | None = None
        self.open = True

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self.transport.abort()

    def on_body(self, body: bytes) -> None:
        self._body = body

    def on_message_complete(self) -> None:
        status = self._parser.get_status_code()
        self.open = self._parser.should_keep_alive()
        text = None if status == 200 else f"status {status}: {self._body[:_MAX_QUOTED_BYTES]!r}"
        if self.due is not None and status >= 200:
            self._answered(self, text)

    def connection_lost(self, error: Exception | None) -> None:
        self.open = False
        if self.due is not None:
            self._answered(self, "a connection that closed with no answer")


class _Run:
    def __init__(self, url: SplitResult, request: bytes, timeout: float) -> None:
        self._url, self._request, self._timeout = url, request, timeout
        self._all: set[_Connection] = set()
        self._idle: deque[_Connection] = deque()
        self._opening: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None

    async def measure(
        self, connections: int, rate: float | None, seconds: float, warm_up: float
    ) -> Timings:
        try:
            for _ in range(connections):
                await asyncio.wait_for(self._connect(), self._timeout)
            await self._phase(None, warm_up, 3)
            return await self._phase(rate, seconds, MIN_CALLS)
        except OSError as error:
            raise Error(f"cannot reach {self._url.netloc}: {error or 'it took too long'}") from None
        finally:
            for connection in self._all:
                connection.due = None
                connection.transport.abort()

    async def _connect(self) -> None:
        secure = self._url.scheme == "https"
        _, connection = await asyncio.get_running_loop().create_connection(
            lambda: _Connection(self._answered),
            self._url.hostname or "",
            self._url.port or (443 if secure else 80),
            ssl=secure,
        )
        self._all.add(connection)
        self._idle.append(connection)

    async def _phase(self, rate: float | None, seconds: float, min_calls: int) -> Timings:
        self._rate, self._min_calls, self._timings = rate, min_calls, Timings()
        self._sent = self._waiting = 0
        self._late = 0.0
        self._done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._start, work = _clock(), time.thread_time()
        self._end = self._start + seconds
        self._send()
        while not (await asyncio.wait([self._done], timeout=min(1, self._timeout)))[0]:
            if any(
                c.due is not None and _clock() - c.due > seconds + self._timeout for c in self._all
            ):
                raise Error(f"a request had no answer in {self._timeout:g} s; see --timeout")
        self._done.result()
        timings = self._timings
        timings.seconds = _clock() - self._start
        if not timings.latencies:
            raise Error(f"every request failed, the first with {timings.failures[0]}")
        if (share := (time.thread_time() - work) / timings.seconds) > _SATURATED_CPU_SHARE:
            timings.limit = f"it used {share:.0%} of a core; run several, or use wrk"
        elif self._late > 0.25 * sum(timings.latencies):
            timings.limit = "it sent late, which makes over a quarter of the latency"
        return timings

    def _send(self, woken: bool = False) -> None:
        if self._timer is not None:
            self._timer.cancel()
        while True:
            now = _clock()
            due = now if self._rate is None else self._start + self._sent / self._rate
            if max(due, now) >= self._end and self._sent >= self._min_calls:
                if not self._waiting and not self._done.done():
                    self._done.set_result(None)
                return
            if not self._idle:
                return
            if due > now:
                self._timer = asyncio.get_running_loop().call_later(due - now, self._send, True)
                return
            connection = self._idle.popleft()
            if not connection.open:
                self._replace(connection)
                continue
            self._late += now - due if woken else 0
            self._sent, self._waiting, connection.due = self._sent + 1, self._waiting + 1, due
            connection.transport.write(self._request)

    def _answered(self, connection: _Connection, failure: str | None) -> None:
        if failure is None:
            self._timings.latencies.append(_clock() - (connection.due or 0))
        else:
            self._timings.failures.append(failure)
        self._waiting, connection.due = self._waiting - 1, None
        self._idle.append(connection)
        self._send()

    def _replace(self, connection: _Connection) -> None:
        def opened(task: asyncio.Task[None]) -> None:
            self._opening.discard(task)
            error = None if task.cancelled() else task.exception()
            if self._done.done() or task.cancelled():
                return
            if error is None:
                self._send()
            else:
                self._done.set_exception(error)

        connection.transport.abort()
        self._all.discard(connection)
        task = asyncio.ensure_future(asyncio.wait_for(self._connect(), self._timeout))
        self._opening.add(task)
        task.add_done_callback(opened)


def generate_load(url: SplitResult, request: bytes, timeout: float, **load: Any) -> Timings:
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(_Selector())) as runner:
        return runner.run(_Run(url, request, timeout).measure(**load))
