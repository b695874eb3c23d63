"""ONNX Runtime's Python package, with which the exporter lists kernels and tries single operators.
Loaded models do not use it: the C++ runtime opens the package's library itself."""

import os
from typing import Any

from jitney.errors import LoadError

_LOG_ONLY_FATAL = 4  # Failures come back as exceptions, and need no log line as well.


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError:
        raise LoadError(
            "ONNX Runtime is not installed; run `pip install onnxruntime`, or "
            "`pip install onnxruntime-gpu` for a GPU"
        ) from None
    return onnxruntime


def open_session(serialized_model: bytes) -> Any:
    """Returns a session that runs on one thread of the CPU. Raises :class:`LoadError`."""
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, _LOG_ONLY_FATAL
    try:
        return runtime.InferenceSession(
            serialized_model, options, ["CPUExecutionProvider"], enable_fallback=0
        )
    except Exception as error:
        raise LoadError(f"ONNX Runtime {runtime.__version__} refuses it: {error}") from None
