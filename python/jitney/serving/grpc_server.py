"""The protocol over gRPC. Each call becomes a request to the same service that HTTP reaches."""

import asyncio
import json
import threading
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import Future
from typing import Any
from urllib.parse import quote

import grpc
from google.protobuf.json_format import ParseDict
from tritonclient.grpc import service_pb2 as messages
from tritonclient.grpc import service_pb2_grpc

from jitney.errors import Error, InputError
from jitney.serving import grpc_messages
from jitney.serving.service import Handler, Response

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    410: grpc.StatusCode.ABORTED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}
_HEADERS = ("authorization", "x-api-key", "x-request-id")
# A gRPC stream is not read further while this many of its requests are unanswered.
_MAX_IN_FLIGHT = 256
# An error's text travels in a header, and clients refuse large ones.
_MAX_DETAILS = 1500


def _route(name: str, version: str = "") -> str:
    # An empty name would change the route, so "/" stands in for it, which is no model's name.
    path = f"/v2/models/{quote(name or '/', safe='')}"
    return f"{path}/versions/{quote(version, safe='')}" if version else path


def _error_of(response: Response) -> str:
    return str(json.loads(response.body)["error"])


class _Calls(service_pb2_grpc.GRPCInferenceServiceServicer):  # type: ignore[misc]
    def __init__(self, service: Handler) -> None:
        self._service = service

    def _send(
        self, context: Any, target: str, body: bytes | None = None, **more: str
    ) -> asyncio.Future[Response]:
        headers = {
            key: value for key, value in context.invocation_metadata() or () if key in _HEADERS
        }
        method = "GET" if body is None else "POST"
        return asyncio.wrap_future(
            self._service.handle(method, target, headers | more, body or b"")
        )

    async def _succeeded(self, context: Any, pending: asyncio.Future[Response]) -> Response:
        response = await pending
        if response.status != 200:
            code = _CODES.get(response.status, grpc.StatusCode.INTERNAL)
            await context.abort(code, _error_of(response)[:_MAX_DETAILS])
        return response

    async def _json(self, context: Any, target: str, body: Any = None) -> Any:
        data = None if body is None else json.dumps(body, default=repr).encode()
        return json.loads((await self._succeeded(context, self._send(context, target, data))).body)

    async def _is_ready(self, context: Any, target: str) -> bool:
        pending = self._send(context, target)
        if (await pending).status == 401:
            await self._succeeded(context, pending)
        return (await pending).status == 200

    def _infer(self, request: Any, context: Any) -> asyncio.Future[Response]:
        try:
            body, length = grpc_messages.encode_request(request)
        except InputError as error:
            refused: asyncio.Future[Response] = asyncio.Future()
            refused.set_result(Response(400, {}, json.dumps({"error": str(error)}).encode()))
            return refused
        target = _route(request.model_name, request.model_version) + "/infer"
        return self._send(context, target, body, **{grpc_messages.JSON_LENGTH.lower(): str(length)})

    async def ServerLive(self, request: Any, context: Any) -> Any:
        return messages.ServerLiveResponse(live=True)

    async def ServerReady(self, request: Any, context: Any) -> Any:
        return messages.ServerReadyResponse(ready=await self._is_ready(context, "/v2/health/ready"))

    async def ModelReady(self, request: Any, context: Any) -> Any:
        target = _route(request.name, request.version) + "/ready"
        return messages.ModelReadyResponse(ready=await self._is_ready(context, target))

    async def ServerMetadata(self, request: Any, context: Any) -> Any:
        return ParseDict(await self._json(context, "/v2"), messages.ServerMetadataResponse())

    async def ModelMetadata(self, request: Any, context: Any) -> Any:
        metadata = await self._json(context, _route(request.name, request.version))
        return ParseDict(metadata, messages.ModelMetadataResponse())

    async def ModelConfig(self, request: Any, context: Any) -> Any:
        config = await self._json(context, _route(request.name, request.version) + "/config")
        return ParseDict({"config": config}, messages.ModelConfigResponse())

    async def ModelStatistics(self, request: Any, context: Any) -> Any:
        target = _route(request.name, request.version) if request.name else "/v2/models"
        return ParseDict(
            await self._json(context, f"{target}/stats"), messages.ModelStatisticsResponse()
        )

    async def RepositoryIndex(self, request: Any, context: Any) -> Any:
        index = await self._json(context, "/v2/repository/index", {"ready": request.ready})
        return ParseDict({"models": index}, messages.RepositoryIndexResponse())

    async def _control(self, request: Any, context: Any, action: str) -> None:
        target = f"/v2/repository/models/{quote(request.model_name or '/', safe='')}/{action}"
        await self._json(context, target, {"parameters": dict.fromkeys(request.parameters, True)})

    async def RepositoryModelLoad(self, request: Any, context: Any) -> Any:
        await self._control(request, context, "load")
        return messages.RepositoryModelLoadResponse()

    async def RepositoryModelUnload(self, request: Any, context: Any) -> Any:
        await self._control(request, context, "unload")
        return messages.RepositoryModelUnloadResponse()

    async def ModelInfer(self, request: Any, context: Any) -> Any:
        response = await self._succeeded(context, self._infer(request, context))
        return grpc_messages.decode_response(response.headers, response.body)

    async def ModelStreamInfer(
        self, requests: AsyncIterator[Any], context: Any
    ) -> AsyncIterator[Any]:
        """Requests run concurrently, and their responses keep the requests' order."""
        waiting: asyncio.Queue[tuple[str, asyncio.Future[Response]] | None] = asyncio.Queue(
            _MAX_IN_FLIGHT
        )

        async def read() -> None:
            try:
                async for request in requests:
                    await waiting.put((request.id, self._infer(request, context)))
            except Exception:  # The client disconnected, or sent an invalid message.
                await waiting.put(None)
                raise
            await waiting.put(None)

        reader = asyncio.create_task(read())
        try:
            while (entry := await waiting.get()) is not None:
                response, reply = await entry[1], messages.ModelStreamInferResponse()
                if response.status == 200:
                    reply.infer_response.CopyFrom(grpc_messages.decode_response(*response[1:]))
                else:
                    reply.error_message, reply.infer_response.id = _error_of(response), entry[0]
                reply.infer_response.parameters["triton_final_response"].bool_param = True
                yield reply
            await reader
        finally:
            reader.cancel()
            while not waiting.empty() and (entry := waiting.get_nowait()) is not None:
                entry[1].cancel()


class GrpcServer:
    """Starts listening when it is constructed, on its own event loop."""

    def __init__(self, service: Handler) -> None:
        self._options = service.options
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="jitney-grpc", daemon=True
        )
        self._thread.start()
        self._server: Any = None
        self._closing: Future[None] | None = None
        try:
            self.port: int = self._start(self._listen(service)).result()
        except BaseException:
            self.stop()
            raise

    def close(self) -> None:
        """Stops accepting calls. Calls in progress have until the shutdown timeout."""
        if self._server is not None and self._closing is None:
            self._closing = self._start(self._server.stop(self._options.shutdown_timeout))

    def stop(self, grace: float = 1.0) -> None:
        """Cancels the calls and streams that are still open after ``grace`` seconds."""
        if self._server is not None:
            self._start(self._server.stop(grace)).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _start(self, work: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _listen(self, service: Handler) -> int:
        options = self._options
        settings = {
            # With port reuse, a second server on this port would silently take half of the calls.
            "grpc.so_reuseport": 0,
            "grpc.max_receive_message_length": min(options.max_body_bytes, 2**31 - 1),
            "grpc.max_send_message_length": -1,
            "grpc.max_allowed_incoming_connections": min(options.max_connections, 2**31 - 1),
        }
        server = grpc.aio.server(
            options=list(settings.items()), maximum_concurrent_rpcs=options.max_connections
        )
        service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(_Calls(service), server)
        host = f"[{options.host}]" if ":" in options.host else options.host
        try:
            port: int = server.add_insecure_port(f"{host}:{options.grpc_port}")
        except RuntimeError:
            raise Error(
                f"cannot listen for gRPC on {options.host} port {options.grpc_port}; "
                "choose another --grpc-port"
            ) from None
        await server.start()
        self._server = server
        return port
