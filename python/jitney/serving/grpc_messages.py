"""Converts gRPC's inference messages to and from the HTTP form, which the runtime validates."""

import json
import struct
from typing import Any

from tritonclient.grpc import service_pb2

from jitney.errors import InputError

JSON_LENGTH = "Inference-Header-Content-Length"

_CONTENTS = {
    "BOOL": "bool_contents",
    "INT64": "int64_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
}


def parameters_of(message: Any) -> dict[str, Any]:
    return {
        name: field.ListFields()[0][1]
        for name, field in message.parameters.items()
        if field.ListFields()
    }


def encode_request(request: Any) -> tuple[bytes, int]:
    """Returns the HTTP body, and the length of its JSON part."""
    raw = list(request.raw_input_contents)
    if raw and (
        len(raw) != len(request.inputs) or any(x.HasField("contents") for x in request.inputs)
    ):
        raise InputError("give raw_input_contents for every input, or contents for every input")
    inputs, blocks = [], []
    for index, tensor in enumerate(request.inputs):
        entry = {"name": tensor.name, "datatype": tensor.datatype, "shape": list(tensor.shape)}
        entry["parameters"] = parameters_of(tensor)
        if raw or tensor.datatype == "BYTES":
            texts = tensor.contents.bytes_contents
            blocks.append(
                raw[index] if raw else b"".join(struct.pack("<I", len(t)) + t for t in texts)
            )
            entry["parameters"]["binary_data_size"] = len(blocks[-1])
        else:
            entry["data"] = list(
                getattr(tensor.contents, _CONTENTS.get(tensor.datatype, "fp32_contents"))
            )
        inputs.append(entry)
    outputs = [
        {"name": output.name, "parameters": parameters_of(output) | {"binary_data": True}}
        for output in request.outputs
    ]
    parameters = parameters_of(request) | {"binary_data_output": True}
    head = json.dumps(
        {"id": request.id, "parameters": parameters, "inputs": inputs, "outputs": outputs}
    )
    return b"".join([head.encode(), *blocks]), len(head)


def decode_response(headers: dict[str, str], body: bytes) -> Any:
    at = int(headers.get(JSON_LENGTH, len(body)))
    head = json.loads(body[:at])
    response = service_pb2.ModelInferResponse(
        model_name=head["model_name"], model_version=head["model_version"], id=head["id"]
    )
    for output in head["outputs"]:
        size = output.pop("parameters")["binary_data_size"]
        response.outputs.add(**output)
        response.raw_output_contents.append(body[at : at + size])
        at += size
    return response
