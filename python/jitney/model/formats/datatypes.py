"""Converts NumPy's dtype names to and from the Open Inference Protocol's. ``None`` is text."""

_FLOATS = {"float16": "FP16", "float32": "FP32", "float64": "FP64", "bfloat16": "BF16"}


def datatype_of(dtype: str | None) -> str:
    return "BYTES" if dtype is None else _FLOATS.get(dtype, dtype.upper())


def dtype_of(datatype: str) -> str | None:
    if datatype in ("BYTES", "STRING"):
        return None
    return next((dtype for dtype, name in _FLOATS.items() if name == datatype), datatype.lower())
