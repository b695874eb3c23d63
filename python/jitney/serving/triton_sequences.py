"""Reads the control inputs and the implicit state of a Triton config's ``sequence_batching``."""

import math
from pathlib import Path
from typing import Any

import torch
from tritonclient.grpc import model_config_pb2 as proto

from jitney.errors import LoadError
from jitney.model.formats.datatypes import dtype_of
from jitney.serving.blueprint import Control, SequenceInputs, State
from jitney.serving.layout import inside

_FLAG_TYPES = {
    "int32_false_true": proto.TYPE_INT32,
    "fp32_false_true": proto.TYPE_FP32,
    "bool_false_true": proto.TYPE_BOOL,
}
_ID_TYPES = (
    proto.TYPE_UINT64,
    proto.TYPE_INT64,
    proto.TYPE_UINT32,
    proto.TYPE_INT32,
    proto.TYPE_STRING,
)
_MAX_STATE_BYTES = 1 << 30
_NO_LIMIT = 1 << 40


def added_tensors(config: Any, side: str) -> list[Any]:
    """The inputs or outputs that the model has besides those that clients see."""
    batching = config.sequence_batching
    if side == "output":
        listed = {output.name for output in config.output}
        return [
            proto.ModelOutput(name=state.output_name, data_type=state.data_type, dims=state.dims)
            for state in batching.state
            if state.output_name not in listed
        ]
    return [
        *(
            proto.ModelInput(name=c.name, data_type=_type_of(c), dims=[1])
            for c in batching.control_input
        ),
        *(
            proto.ModelInput(name=s.input_name, data_type=s.data_type, dims=s.dims)
            for s in batching.state
        ),
    ]


def sequence_inputs(config: Any, folder: Path) -> SequenceInputs:
    names = [tensor.name for tensor in (*config.input, *added_tensors(config, "input"))]
    if twice := [name for name in names if names.count(name) > 1]:
        raise LoadError(
            f"config.pbtxt has '{twice[0]}' twice among inputs, control inputs and states"
        )
    batching, batch = config.sequence_batching, [1] * (config.max_batch_size > 0)
    is_direct = not batching.HasField("oldest")
    return SequenceInputs(
        [_control(entry, [*batch, 1]) for entry in batching.control_input],
        [
            State(state.input_name, state.output_name, _initial(state, batch, folder))
            for state in batching.state
        ],
        max(
            1,
            config.max_batch_size
            if is_direct
            else batching.oldest.max_candidate_sequences or _NO_LIMIT,
        ),
        is_direct,
    )


def _kind_of(entry: Any) -> str:
    if len(entry.control) != 1:
        raise LoadError(f"the control input '{entry.name}' must have exactly one control")
    kinds = proto.ModelSequenceBatching.Control.Kind
    return str(kinds.Name(entry.control[0].kind)).removeprefix("CONTROL_SEQUENCE_")


def _flag_values(entry: Any) -> tuple[int, list[Any]]:
    given = [
        (data_type, list(values))
        for field, data_type in _FLAG_TYPES.items()
        if (values := getattr(entry.control[0], field))
    ]
    if len(given) != 1 or len(given[0][1]) != 2:
        raise LoadError(
            f"the control input '{entry.name}' needs two values in one of {', '.join(_FLAG_TYPES)}"
        )
    return given[0]


def _type_of(entry: Any) -> int:
    if _kind_of(entry) != "CORRID":
        return _flag_values(entry)[0]
    if entry.control[0].data_type not in _ID_TYPES:
        names = ", ".join(map(proto.DataType.Name, _ID_TYPES))
        raise LoadError(f"the control input '{entry.name}' needs a data_type, one of {names}")
    return entry.control[0].data_type


def _torch_dtype(data_type: int) -> torch.dtype | None:
    name = dtype_of(proto.DataType.Name(data_type).removeprefix("TYPE_"))
    return getattr(torch, name, None) if name else None


def _control(entry: Any, shape: list[int]) -> Control:
    kind, dtype = _kind_of(entry), _torch_dtype(_type_of(entry))
    values = (0, 0) if kind == "CORRID" else _flag_values(entry)[1]
    off, on = (torch.full(shape, value, dtype=dtype) for value in values)
    return Control(entry.name, kind, off, on, is_text=dtype is None)


def _initial(state: Any, batch: list[int], folder: Path) -> torch.Tensor:
    """Zeros where Triton leaves the first state undefined."""
    subject, dtype = f"the state '{state.input_name}'", _torch_dtype(state.data_type)
    if dtype is None:
        raise LoadError(f"{subject} needs a numeric data_type; jitney does not support text there")
    first = state.initial_state[0] if state.initial_state else None
    dims = list(first.dims) if first else [1 if size == -1 else size for size in state.dims]
    fits = len(dims) == len(state.dims) and all(
        size >= 0 and wanted in (-1, size) for size, wanted in zip(dims, state.dims, strict=True)
    )
    if not fits or len(state.initial_state) > 1 or (first and first.data_type != state.data_type):
        raise LoadError(
            f"{subject} needs one initial_state, of its data_type and with fixed dims that fit"
        )
    size = math.prod(dims) * dtype.itemsize
    if size > _MAX_STATE_BYTES:
        raise LoadError(f"{subject} takes {size} bytes, and the limit is 1 GiB")
    if not first or not first.data_file or not size:
        return torch.zeros([*batch, *dims], dtype=dtype)
    file = folder / "initial_state" / inside(first.data_file, "data_file")
    if not file.is_file() or file.stat().st_size != size:
        raise LoadError(f"{subject} needs '{file}', with exactly {size} bytes")
    return torch.frombuffer(bytearray(file.read_bytes()), dtype=dtype).reshape([*batch, *dims])
