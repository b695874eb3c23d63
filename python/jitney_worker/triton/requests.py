"""Triton's requests and responses, and calls to other models."""

import asyncio
import json
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any, NoReturn

from jitney_worker import channel
from jitney_worker.events import as_text
from jitney_worker.triton.errors import TritonError, TritonModelException, error_for, unsupported
from jitney_worker.triton.tensors import Tensor

SEQUENCE_START, SEQUENCE_END = 1, 2
# The protocol's own parameters, which Triton does not show to a model.
_RESERVED = (
    "sequence_id",
    "sequence_start",
    "sequence_end",
    "priority",
    "timeout",
    "binary_data_output",
)
#: The name of the model in this process, if it has no other instance that could answer a call.
lone_model: str | None = None


class InferenceResponse:
    __slots__ = ("_error", "_parameters", "_tensors")

    def __init__(
        self,
        output_tensors: Sequence[Tensor] = (),
        error: TritonError | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        self._tensors, self._error, self._parameters = list(output_tensors), error, parameters

    def output_tensors(self) -> list[Tensor]:
        return self._tensors

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return json.dumps(self._parameters) if self._parameters else ""


class _Trace:
    def get_context(self, mode: str = "opentelemetry") -> None:
        """No request is traced."""


class InferenceRequest:
    _model_name, _model_version = "", -1
    #: The request's place in the server's batch, if it came from there.
    _index: int | None = None
    _parameters: dict[str, Any] | None = None
    _parameters_json = ""

    def __init__(
        self,
        *,
        model_name: str,
        inputs: Sequence[Tensor],
        requested_output_names: Sequence[str] = (),
        model_version: int = -1,
        request_id: str = "",
        correlation_id: int | str = 0,
        flags: int = 0,
        timeout: int = 0,
        parameters: Mapping[str, Any] | None = None,
        preferred_memory: object = None,
        trace: object = None,
    ) -> None:
        self._model_name, self._model_version = as_text(model_name), int(model_version)
        self._inputs, self._outputs = (
            list(inputs),
            [as_text(name) for name in requested_output_names],
        )
        if not all(isinstance(tensor, Tensor) for tensor in self._inputs):
            raise TritonModelException("each of a request's inputs must be a Tensor")
        self._id = as_text(request_id)
        if isinstance(correlation_id, bytes | str):
            correlation_id = as_text(correlation_id)
        else:
            correlation_id = int(correlation_id)  # It may be a number of NumPy's.
        self._parameters = {
            **(parameters or {}),
            "sequence_id": correlation_id,
            "timeout": int(timeout),
        }
        self.set_flags(flags)

    @classmethod
    def _received(
        cls, index: int | None, inputs: list[Tensor], name: str, parameters: str, outputs: list[str]
    ) -> "InferenceRequest":
        request = cls.__new__(cls)
        request._index, request._inputs, request._id = index, inputs, name
        request._parameters_json, request._outputs = parameters, outputs
        return request

    @property
    def _all_parameters(self) -> dict[str, Any]:
        if self._parameters is None:
            self._parameters = json.loads(self._parameters_json or "{}")
        return self._parameters

    def inputs(self) -> list[Tensor]:
        return self._inputs

    def request_id(self) -> str:
        return self._id

    def requested_output_names(self) -> list[str]:
        return list(self._outputs)

    def correlation_id(self) -> int | str:
        return self._all_parameters.get("sequence_id") or 0

    def flags(self) -> int:
        start, end = (bool(self._all_parameters.get(f"sequence_{x}")) for x in ("start", "end"))
        return SEQUENCE_START * start | SEQUENCE_END * end

    def set_flags(self, flags: int) -> None:
        self._all_parameters["sequence_start"] = bool(flags & SEQUENCE_START)
        self._all_parameters["sequence_end"] = bool(flags & SEQUENCE_END)

    def timeout(self) -> int:
        return self._all_parameters.get("timeout") or 0

    def parameters(self) -> str:
        return json.dumps({k: v for k, v in self._all_parameters.items() if k not in _RESERVED})

    def trace(self) -> _Trace:
        return _Trace()

    def is_cancelled(self) -> bool:
        return self._index is not None and channel.connect().ask("is_cancelled", self._index)

    def get_response_sender(self) -> NoReturn:
        raise unsupported("decoupled models")

    def set_release_flags(self, flags: int) -> None:
        if flags != 1:
            raise unsupported("rescheduling a request")

    def exec(self, decoupled: bool = False) -> Any:
        return _wait(self._submit(), decoupled)

    def async_exec(self, decoupled: bool = False) -> Awaitable[Any]:
        return asyncio.ensure_future(asyncio.to_thread(_wait, self._submit(), decoupled))

    def _submit(self) -> int:
        if self._model_name == lone_model and self._model_version < 0:
            raise TritonModelException(f"'{lone_model}' calls itself, and has only one instance")
        question = {
            "model": self._model_name,
            "version": self._model_version if self._model_version >= 0 else None,
            "inputs": self._inputs,
            "outputs": self._outputs,
            "id": self._id,
            "parameters": json.dumps(self._all_parameters),
            "timeout": self.timeout() or None,
            "sequence": str(self.correlation_id()) if self.correlation_id() else None,
            "start": bool(self.flags() & SEQUENCE_START),
            "end": bool(self.flags() & SEQUENCE_END),
        }
        return channel.connect().ask("call", question)


def _wait(ticket: int, as_iterator: bool) -> Any:
    reply = channel.connect().ask("wait", ticket)
    if "error" in reply:
        response = InferenceResponse(error=error_for(reply["status"], reply["error"]))
    else:
        response = InferenceResponse([Tensor(*output) for output in reply["outputs"]])
    return iter([response]) if as_iterator else response
