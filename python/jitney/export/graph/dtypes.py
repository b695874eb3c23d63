"""Converts between torch's dtypes and ONNX's element types."""

from typing import Any

import onnx
import torch
from onnx import TensorProto

from jitney.export.signals import Unsupported

_TO_ONNX = {
    torch.bool: TensorProto.BOOL,
    torch.uint8: TensorProto.UINT8,
    torch.uint16: TensorProto.UINT16,
    torch.uint32: TensorProto.UINT32,
    torch.uint64: TensorProto.UINT64,
    torch.int8: TensorProto.INT8,
    torch.int16: TensorProto.INT16,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
    torch.float32: TensorProto.FLOAT,
    torch.float64: TensorProto.DOUBLE,
}
FROM_ONNX: dict[int, torch.dtype] = {code: dtype for dtype, code in _TO_ONNX.items()}


def to_onnx(dtype: torch.dtype) -> int:
    if dtype not in _TO_ONNX:
        raise Unsupported(f"ONNX Runtime has no {dtype}")
    return _TO_ONNX[dtype]


def type_text(dtype: torch.dtype) -> str:
    """The type's name in ONNX's schemas, such as ``tensor(float)``."""
    return f"tensor({TensorProto.DataType.Name(to_onnx(dtype)).lower()})"


def dtype_of(value: Any) -> torch.dtype:
    """The dtype of a tensor, or of a number in TorchScript. The export holds quantized tensors as
    floats."""
    if isinstance(value, bool | int | float):
        return {bool: torch.bool, int: torch.int64, float: torch.float64}[type(value)]
    return torch.float32 if getattr(value, "is_quantized", False) else value.dtype


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    dense = tensor.detach().resolve_neg().contiguous().view(-1)
    return dense.view(torch.uint8).numpy().data if dense.numel() else memoryview(b"")


def tensor_proto(name: str, tensor: torch.Tensor) -> TensorProto:
    return onnx.TensorProto(
        name=name,
        data_type=to_onnx(tensor.dtype),
        dims=tensor.shape,
        raw_data=bytes(raw_bytes(tensor)),
    )
