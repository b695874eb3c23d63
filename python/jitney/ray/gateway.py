"""Routes requests to replicas.

The gateway retries a dead replica's requests, and pins each sequence to one replica.
"""

import asyncio
import contextlib
import contextvars
import json
import weakref
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from dataclasses import asdict, replace
from typing import Any, TypeVar

from ray.exceptions import ActorDiedError, OutOfMemoryError

from jitney._native import native
from jitney.ray.messages import LOST_OWNER, Request, Step
from jitney.ray.metrics import add_up
from jitney.ray.stage import LOST, MAX_DEATHS
from jitney.serving import asgi
from jitney.serving.grpc import start_grpc
from jitney.serving.options import Options
from jitney.serving.responses import Headers, Response, refusal
from jitney.serving.service import Service

# A call through Ray costs milliseconds, so requests that arrive together are sent as one bundle. A
# bundle holds as many requests as a replica can answer in this time.
_BUNDLE_SECONDS, _MAX_BUNDLE = 0.02, 32
# If this many requests fit in a bundle, Ray's overhead dominates. A partial bundle is then held,
# for a limited time, so that it fills while the previous one is in flight.
_CHEAP_BUNDLE, _MAX_HOLD_SECONDS = 16, 0.1
_READY_SECONDS, _GONE_POLL_SECONDS = 2.0, 0.1
# What Ray may add to the time that a request waits and runs.
_DELIVERY_SECONDS = 5.0
_MAX_SEQUENCES = 1 << 18
_JSON = {"Content-Type": "application/json"}

T = TypeVar("T")
_Waiting = tuple[Request, asyncio.Future[Response]]


def screening_service(options: Options) -> Service:
    """A service with no models, which checks keys and origins and writes the log."""
    return Service(**asdict(replace(options, workers=1)))


class Gateway:
    """Has the interface of a :class:`jitney.Service`. Create it on the event loop that it will use.

    Args:
        public: The gateway listens on more than loopback, so it accepts any ``Host``.
    """

    def __init__(self, replicas: Any, options: Options, public: bool = False) -> None:
        self.options, self.ready = options, True
        self._screening, self._public = screening_service(options), public
        self.log = self._screening.log
        self._replicas, self._answer = replicas, replicas.options(method_name="answer")
        self._loop = asyncio.get_running_loop()
        self._count = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._waiting: dict[str, list[_Waiting]] = {}
        self._bundle_sizes: dict[str, int] = {}
        self._in_flight: dict[str, asyncio.Task[None]] = {}
        self._owners: OrderedDict[tuple[str, str], str] = OrderedDict()
        self._sequence_locks: weakref.WeakValueDictionary[tuple[str, str], asyncio.Lock] = (
            weakref.WeakValueDictionary()
        )

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        await asgi.answer(scope, receive, send, self._submit, self.options, self.reserve())

    def reserve(self) -> "native.Reservation":
        return self._screening.reserve()

    def start_grpc(self) -> "native.GrpcServer":
        return start_grpc(self._screening, self._forward)

    def _forward(
        self, method: str, target: str, headers: Headers, body: bytes, is_gone: Callable[[], bool]
    ) -> Future[Response]:
        """For any thread."""

        async def submit() -> Response:
            reply = self._submit(method, target, headers, body)
            while not (await asyncio.wait([reply], timeout=_GONE_POLL_SECONDS))[0]:
                if is_gone():
                    reply.cancel()
                    return refusal(499, "the client has gone")
            return reply.result()

        return asyncio.run_coroutine_threadsafe(submit(), self._loop)

    def _submit(
        self,
        method: str,
        target: str,
        headers: Mapping[str, str | bytes],
        body: bytes,
        loopback: bool = False,
    ) -> asyncio.Future[Response]:
        request, options = Request(method, target, dict(headers), body), self.options
        reply: asyncio.Future[Response] = self._loop.create_future()
        loopback = loopback and not self._public
        if screened := self._screening.check_access(method, target, headers, loopback=loopback):
            reply.set_result(screened)
        elif target == "/v2/health/live":
            reply.set_result(Response(200, _JSON, b'{"live":true}'))
        elif target == "/v2/health/ready":
            self._start(self._readiness(request, reply))
        elif (method, target) == ("GET", "/metrics"):
            self._start(self._deliver([reply], lambda: self._metrics(request)))
        elif self._count < options.max_queue_requests and (memory := self.reserve()).try_resize(
            len(body)
        ):
            self._admit(request, reply, memory)
        else:
            reply.set_result(refusal(503, "the queue is full; try again, or add replicas"))
        return reply

    def _admit(
        self, request: Request, reply: asyncio.Future[Response], memory: "native.Reservation"
    ) -> None:
        def release_capacity(_: object) -> None:
            self._count -= 1
            memory.set(0)

        self._count += 1
        reply.add_done_callback(release_capacity)
        if step := Step.of(request, self.options.max_body_bytes):
            self._start(self._deliver([reply], lambda: self._step(request, step, reply)))
            return
        self._waiting.setdefault(request.target, []).append((request, reply))
        self._loop.call_soon(self._flush, request.target)

    def _start(self, work: Any) -> asyncio.Task[None]:
        # Use a new context. In a request's context, Ray would give every call that request's id,
        # and cancel the calls along with it.
        task = self._loop.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _flush(self, target: str) -> None:
        entries, size = self._waiting.pop(target, []), self._bundle_sizes.get(target, 1)
        entries = [entry for entry in entries if not entry[1].cancelled()]
        for first in range(0, len(entries), size):
            bundle = entries[first : first + size]
            if target in self._in_flight and len(bundle) < size >= _CHEAP_BUNDLE:
                self._waiting[target] = bundle
            else:
                self._send(target, bundle)

    def _send(self, target: str, bundle: list[_Waiting]) -> None:
        async def call() -> list[Response]:
            responses, seconds = await self._answer.remote([request for request, _ in bundle])
            if responses[0].status == 200 and len(self._bundle_sizes) < _MAX_SEQUENCES:
                fitting = _BUNDLE_SECONDS / max(seconds, 1e-6)
                self._bundle_sizes[target] = max(1, min(int(fitting), _MAX_BUNDLE))
            return list(responses)

        def release_held(*_: object) -> None:
            if self._in_flight.get(target) is task:
                del self._in_flight[target]
                self._flush(target)
            timer.cancel()

        task = self._in_flight[target] = self._start(self._deliver([r for _, r in bundle], call))
        task.add_done_callback(release_held)
        timer = self._loop.call_later(
            _MAX_HOLD_SECONDS, release_held
        )  # In case the replica has died.
        if len(bundle) == 1:  # Ray drops a cancelled call that has not started.
            bundle[0][1].add_done_callback(lambda reply: reply.cancelled() and task.cancel())

    async def _deliver(
        self, replies: list[asyncio.Future[Response]], call: Callable[[], Awaitable[list[Response]]]
    ) -> None:
        seconds = self.options.queue_timeout + self.options.run_timeout + _DELIVERY_SECONDS
        try:
            async with asyncio.timeout(seconds):
                responses = await self._retry(call)
        except TimeoutError:
            responses = [refusal(503, f"no replica answered in {seconds:g} s")] * len(replies)
        except Exception as error:
            # Ray's message has a traceback, with the paths and addresses of the cluster's nodes.
            message = f"Ray could not deliver the request ({type(error).__name__}); see Ray's logs"
            self.log("error", message)
            responses = [refusal(500, message)] * len(replies)
        for reply, response in zip(replies, responses, strict=True):
            if not reply.done():
                reply.set_result(response)

    @staticmethod
    async def _retry(call: Callable[[], Awaitable[T]]) -> T:
        deaths = 0
        while True:
            try:
                return await call()
            except LOST as error:
                deaths += isinstance(error, ActorDiedError | OutOfMemoryError)
                if deaths > MAX_DEATHS:
                    raise
                await asyncio.sleep(0.05)

    async def _step(
        self, request: Request, step: Step, reply: asyncio.Future[Response]
    ) -> list[Response]:
        key = step.model, step.sequence
        lock = self._sequence_locks.setdefault(key, asyncio.Lock())
        async with lock:
            if reply.cancelled():
                return [refusal(499, "the client has gone")]
            owner = self._owners.pop(key, None)
            if owner or step.starts:
                # Until the replica answers, it is unknown whether this step has changed the state.
                self._owners[key] = LOST_OWNER
            handle = self._replicas.options(method_name="step", session_id=owner or "")
            response, replica = await handle.remote(request, step, owner)
            self._owners.pop(key, None)
            if response.status == 200 and not step.ends:
                self._owners[key] = replica
            elif response.status != 200 and owner:
                self._owners[key] = owner if replica == owner else LOST_OWNER
            if len(self._owners) > _MAX_SEQUENCES:
                self._owners.popitem(last=False)
            return [response]

    async def _metrics(self, request: Request) -> list[Response]:
        """The sum over the replicas that answer."""
        calls = self._replicas.broadcast("metrics", request)
        answers = await calls.results_async(timeout_s=_DELIVERY_SECONDS, return_exceptions=True)
        pages = [answer for answer in answers if isinstance(answer, Response)]
        if not pages:
            return [refusal(503, "no replica answered")]
        return [pages[0]._replace(body=add_up(page.body for page in pages))]

    async def _readiness(self, request: Request, reply: asyncio.Future[Response]) -> None:
        response = Response(400, _JSON, json.dumps({"live": True, "ready": False}).encode())
        with contextlib.suppress(Exception):  # What keeps Ray from answering keeps it from serving.
            async with asyncio.timeout(_READY_SECONDS):
                if self.ready:
                    response = (await self._retry(lambda: self._answer.remote([request])))[0][0]
        if not reply.done():
            reply.set_result(response)
