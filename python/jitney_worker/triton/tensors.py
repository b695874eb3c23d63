"""Triton's tensor, and its names for dtypes."""

from typing import Any

import numpy as np

from jitney_worker import channel
from jitney_worker.events import as_text
from jitney_worker.triton.errors import TritonModelException

# In the order of the enumeration DataType, which begins at 1.
TRITON_STRING_TO_NUMPY: dict[str, type] = {
    "TYPE_BOOL": bool,
    "TYPE_UINT8": np.uint8,
    "TYPE_UINT16": np.uint16,
    "TYPE_UINT32": np.uint32,
    "TYPE_UINT64": np.uint64,
    "TYPE_INT8": np.int8,
    "TYPE_INT16": np.int16,
    "TYPE_INT32": np.int32,
    "TYPE_INT64": np.int64,
    "TYPE_FP16": np.float16,
    "TYPE_FP32": np.float32,
    "TYPE_FP64": np.float64,
    "TYPE_STRING": np.object_,
}
_BY_NUMBER = dict(enumerate(TRITON_STRING_TO_NUMPY.values(), 1))
_STRING, _BFLOAT16 = 13, 14


def triton_string_to_numpy(triton_type_string: str) -> type:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> type | None:
    return _BY_NUMBER.get(data_type)


def numpy_to_triton_type(data_type: Any) -> int | None:
    dtype = np.dtype(data_type)
    if dtype.kind in "SU":
        return _STRING
    return next((number for number, own in _BY_NUMBER.items() if dtype == own), None)


def serialize_byte_tensor(input_tensor: np.ndarray) -> Any:
    return channel.pack_strings(input_tensor) if input_tensor.size else ()


def deserialize_bytes_tensor(encoded_tensor: Any) -> np.ndarray:
    return channel.unpack_strings(encoded_tensor, 0, len(encoded_tensor))


class Tensor(channel.Outgoing):
    __slots__ = ()

    def __init__(self, name: str, numpy_array: np.ndarray) -> None:
        array = np.asarray(numpy_array)
        if not channel.can_send(array.dtype):
            raise TritonModelException(f"'{name}' is {array.dtype}, which Triton has no type for")
        self.label, self.array = name if type(name) is str else as_text(name), array

    @staticmethod
    def from_dlpack(name: str, dlpack: Any) -> "Tensor":
        """Takes an object with ``__dlpack__``, or a capsule."""
        if isinstance(dlpack, np.ndarray):
            return Tensor(name, dlpack)
        import torch  # NumPy takes no capsule, bfloat16 or GPU memory.

        tensor = torch.from_dlpack(dlpack).cpu()
        if tensor.dtype == torch.bfloat16:
            return Tensor(name, tensor.view(torch.uint16).numpy().view(channel.BFLOAT16))
        return Tensor(name, tensor.numpy())

    def name(self) -> str:
        return self.label

    def as_numpy(self) -> np.ndarray:
        if self.array.dtype is channel.BFLOAT16:
            raise TritonModelException(f"'{self.label}' is bfloat16; read it through DLPack")
        return self.array

    def shape(self) -> list[int]:
        return list(self.array.shape)

    def triton_dtype(self) -> int:
        return numpy_to_triton_type(self.array.dtype) or _BFLOAT16

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __dlpack__(self, **options: Any) -> Any:
        if self.array.dtype != channel.BFLOAT16:
            return self.array.__dlpack__(**options)
        import torch

        bits = torch.from_numpy(self.array.view(np.uint16))
        return bits.view(torch.bfloat16).__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.array.__dlpack_device__()
