"""The gRPC calls other than inference and health. Each becomes a request to the route of the same
meaning."""

import json
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple
from urllib.parse import quote

from google.protobuf.json_format import ParseDict
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from jitney.serving.responses import Headers, Response, refusal


class _Call(NamedTuple):
    target: Callable[[Any], str]
    #: Makes the JSON to post. Without it, the request is a GET.
    body: Callable[[Any], Any] | None = None
    #: The field of the reply that holds the route's JSON, unless that is the whole reply.
    field: str | None = None


def _name(model: str) -> str:
    # An empty name would change the route, so "/" stands in for it, which is no model's name.
    return quote(model or "/", safe="")


def _model(request: Any) -> str:
    path = f"/v2/models/{_name(request.name)}"
    return f"{path}/versions/{quote(request.version, safe='')}" if request.version else path


def _control(action: str) -> _Call:
    return _Call(
        lambda r: f"/v2/repository/models/{_name(r.model_name)}/{action}",
        lambda r: {"parameters": dict.fromkeys(r.parameters, True)},
    )


_CALLS = {
    "ModelReady": _Call(lambda r: f"{_model(r)}/ready"),
    "ServerMetadata": _Call(lambda _: "/v2"),
    "ModelMetadata": _Call(_model),
    "ModelConfig": _Call(lambda r: f"{_model(r)}/config", field="config"),
    "ModelStatistics": _Call(lambda r: f"{_model(r) if r.name else '/v2/models'}/stats"),
    "RepositoryIndex": _Call(
        lambda _: "/v2/repository/index", lambda r: {"ready": r.ready}, "models"
    ),
    "RepositoryModelLoad": _control("load"),
    "RepositoryModelUnload": _control("unload"),
}


def call(
    send: Callable[..., Future[Response]],
    _: str,
    name: str,
    headers: Headers,
    message: bytes,
    is_gone: Callable[[], bool],
) -> Future[Response]:
    """A successful response's body is the reply's message."""
    result: Future[Response] = Future()
    if name not in _CALLS:
        result.set_result(refusal(501, f"jitney does not have the call {name[:100]}"))
        return result
    try:
        request = getattr(service_pb2, f"{name}Request").FromString(message)
    except DecodeError:
        result.set_result(refusal(400, f"the request is not a valid {name}Request message"))
        return result

    def translate(answered: Future[Response]) -> None:
        try:
            result.set_result(_translated(name, answered.result()))
        except Exception as error:
            result.set_exception(error)

    target, body, _field = _CALLS[name]
    method, data = ("GET", b"") if body is None else ("POST", json.dumps(body(request)).encode())
    send(method, target(request), headers, data, is_gone).add_done_callback(translate)
    return result


def _translated(name: str, response: Response) -> Response:
    if name == "ModelReady" and response.status != 401:
        fields = {"ready": response.status == 200}
    elif response.status != 200:
        return response
    else:
        field, value = _CALLS[name].field, json.loads(response.body)
        fields = {field: value} if field else value
    reply = ParseDict(fields, getattr(service_pb2, f"{name}Response")(), ignore_unknown_fields=True)
    return Response(200, {}, reply.SerializeToString())
