"""Loads an archive's handler, and turns the server's orders into its calls."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from jitney_worker import events
from jitney_worker.channel import Outgoing
from jitney_worker.torchserve import bodies
from jitney_worker.torchserve.context import Context, Headers, RequestProcessor
from jitney_worker.torchserve.loading import load_handler


class TorchServeBackend:
    NO_MEMORY = 507

    def __init__(self, setup: dict[str, Any]) -> None:
        folder = Path(setup["folder"])
        os.chdir(folder)
        self._context = Context(setup, _read_yaml(folder, setup["manifest"]))
        if setup["runs_own_code"]:
            sys.path.insert(0, str(folder))
        if setup["is_built_in"]:
            from jitney_worker.torchserve.built_in import BuiltInHandler

            self._handle: Any = BuiltInHandler(setup).handle
        else:
            self._handle = load_handler(self._context, setup["threads"])
        self.greeting: dict[str, Any] = {}

    def finalize(self) -> None:
        """Handlers have no such method."""

    def execute(self, received: list[Any]) -> list[dict[str, Any]]:
        context, replies = self._context, {}
        data: list[dict[str, Any]] = []
        context.request_ids, context.request_processor = {}, []
        accepted: list[tuple[int, bool]] = []
        for index, (inputs, name, parameters, *_) in enumerate(received):
            given = json.loads(parameters or "{}")
            try:
                fields, headers = _read_request(inputs[0][1].item(), given)
            except ValueError as error:
                replies[index] = {"status": 400, "error": str(error)}
                continue
            context.request_ids[len(data)] = name
            context.request_processor.append(RequestProcessor(headers))
            data.append(fields)
            accepted.append((index, "http_headers" in given))
        if data:
            requests = list(context.request_processor)
            results = self._call(data)
            for (index, is_http), request, result in zip(accepted, requests, results, strict=True):
                replies[index] = _reply(result, request, is_http)
        return [replies[index] for index in range(len(received))]

    def _call(self, data: list[dict[str, Any]]) -> list[Any]:
        count = len(data)
        try:
            results = self._handle(data, self._context)
        except MemoryError:
            raise
        except Exception as error:
            events.log_exception("the handler", error)
            return [_failure_for(error)] * count
        if not isinstance(results, list):
            return [bodies.Failure(503, "Invalid model predict output")] * count
        if len(results) != count:
            return [bodies.Failure(503, "number of batch response mismatched")] * count
        return results


def _read_yaml(folder: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    """The server has read this too, but JSON could not carry its numeric keys and dates."""
    name = manifest["model"].get("configFile")
    return (name and yaml.safe_load((folder / name).read_bytes())) or {}


def _read_request(body: bytes, parameters: dict[str, Any]) -> tuple[dict[str, Any], Headers]:
    """Over the Open Inference Protocol, the request's parameters stand for its headers."""
    given = parameters.get("http_headers", parameters)
    if not isinstance(given, dict):
        raise ValueError("the parameter http_headers must be an object")
    headers, fields = Headers(given), {}
    for name, kind, value in bodies.fields_of(body, str(headers.get("Content-Type", ""))):
        fields[name] = value
        headers.setdefault(name, {"content-type": kind})
    return fields, headers


def _failure_for(error: Exception) -> bodies.Failure:
    names = [base.__name__ for base in type(error).__mro__]
    if "PredictionException" in names:
        return bodies.Failure(vars(error).get("error_code", 500), str(vars(error).get("message")))
    if isinstance(error, NotImplementedError) and str(error).startswith("jitney"):
        return bodies.Failure(501, str(error))
    return bodies.Failure(503, "Prediction failed")


def _reply(result: Any, request: RequestProcessor, is_http: bool) -> dict[str, Any]:
    status = result.status if isinstance(result, bodies.Failure) else request.status or 200
    # A reply with one of these would have to go without its body.
    if not isinstance(status, int) or not 200 <= status <= 599 or status in (204, 304):
        return {"status": 503, "error": "the handler set a status that jitney cannot send"}
    if isinstance(result, bodies.Failure):
        return {"status": max(status, 400), "error": result.message}
    try:
        body, headers = (
            bodies.encode_result(result),
            bodies.checked_headers(request.response_headers),
        )
    except (TypeError, ValueError, RecursionError) as error:
        events.log_exception("encoding the handler's result", error)
        return {"status": 503, "error": "Unsupported model output data type."}
    if status >= 400 and not is_http:
        return {"status": status, "error": body[:4000].decode(errors="replace")}
    return {
        "outputs": [Outgoing("prediction", np.array([body], object))],
        "http": [status, headers],
    }
