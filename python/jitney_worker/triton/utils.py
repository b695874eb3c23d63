"""What a model imports as ``triton_python_backend_utils``."""

from typing import Any, NamedTuple, NoReturn

from jitney_worker import channel
from jitney_worker.events import as_text
from jitney_worker.triton import requests
from jitney_worker.triton.config import ModelConfig as ModelConfig
from jitney_worker.triton.errors import TritonError as TritonError
from jitney_worker.triton.errors import TritonModelException as TritonModelException
from jitney_worker.triton.errors import unsupported
from jitney_worker.triton.observing import Logger as Logger
from jitney_worker.triton.observing import MetricFamily as MetricFamily
from jitney_worker.triton.requests import InferenceRequest as InferenceRequest
from jitney_worker.triton.requests import InferenceResponse as InferenceResponse
from jitney_worker.triton.tensors import TRITON_STRING_TO_NUMPY as TRITON_STRING_TO_NUMPY
from jitney_worker.triton.tensors import Tensor as Tensor
from jitney_worker.triton.tensors import deserialize_bytes_tensor as deserialize_bytes_tensor
from jitney_worker.triton.tensors import numpy_to_triton_type as numpy_to_triton_type
from jitney_worker.triton.tensors import serialize_byte_tensor as serialize_byte_tensor
from jitney_worker.triton.tensors import triton_string_to_numpy as triton_string_to_numpy
from jitney_worker.triton.tensors import triton_to_numpy_type as triton_to_numpy_type

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START = requests.SEQUENCE_START
TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = requests.SEQUENCE_END
TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1
TRITONSERVER_REQUEST_RELEASE_ALL = 1
TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 2
TRITONSERVER_MEMORY_CPU = 0
TRITONSERVER_MEMORY_GPU = 2


class PreferredMemory(NamedTuple):
    """Only a wish. Every tensor is in the CPU's memory."""

    preferred_memory_type: int
    preferred_device_id: int = 0


def _tensor_named(tensors: list[Tensor], name: str) -> Tensor | None:
    for tensor in tensors:
        if tensor.label == name:
            return tensor
    return None


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return _tensor_named(inference_request.inputs(), name)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return _tensor_named(inference_response.output_tensors(), name)


def get_input_config_by_name(model_config: dict[str, Any], name: str) -> Any:
    return next((entry for entry in model_config.get("input", ()) if entry["name"] == name), None)


def get_output_config_by_name(model_config: dict[str, Any], name: str) -> Any:
    return next((entry for entry in model_config.get("output", ()) if entry["name"] == name), None)


def using_decoupled_model_transaction_policy(model_config: dict[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    version = int(model_version) if model_version else None
    return channel.connect().ask("is_model_ready", [as_text(model_name), version])


def load_model(model_name: str, config: str = "", files: object = None) -> None:
    """The server loads a repository's models by itself, so this only checks that it has."""
    if config or files or not is_model_ready(model_name):
        raise unsupported("load_model(); put the model into the repository")


def unload_model(model_name: str, unload_dependents: bool = False) -> NoReturn:
    raise unsupported("unload_model()")
