"""Where a call's time goes, by operator."""

import json
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from jitney._native import native
from jitney.model import Model
from jitney.verify.probes import Values

_WARM_UP_CALLS, _MAX_CALLS = 3, 200


@dataclass(frozen=True)
class OperatorTime:
    name: str
    #: Both are averages for one call of the model. The time excludes nested operators.
    calls: float
    seconds: float


def profile(load: Callable[[], Model], inputs: Values, seconds: float = 1.0) -> list[OperatorTime]:
    """Returns each operator's time, slowest first. This function loads the model itself, because
    ONNX Runtime's profiling must be turned on before loading."""
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(native.OnnxProfiler(Path(folder))) as onnx_profiler,
    ):
        model = load()
        for _ in range(_WARM_UP_CALLS):
            model.infer(inputs)
        if onnx_profiler.has_model:
            calls = _call(model, inputs, seconds)
            times = _from_onnxruntime(json.loads(onnx_profiler.finish().read_bytes()))
        elif model.explain_flat(inputs).steps:
            calls, times = _from_engine(model, inputs, seconds)
        else:
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Silences the profiler's own log.
            with torch.profiler.profile(acc_events=True) as profiler:
                calls = _call(model, inputs, seconds)
            times = [
                (e.name, e.self_device_time_total or e.self_cpu_time_total)
                for e in profiler.events() or ()
            ]
    grouped = defaultdict(list)
    for name, microseconds in times:
        grouped["(between operators)" if name == model.method_name else name].append(microseconds)
    rows = (OperatorTime(n, len(t) / calls, sum(t) / calls / 1e6) for n, t in grouped.items())
    return sorted(rows, key=lambda row: -row.seconds)


def _call(model: Model, inputs: Values, seconds: float) -> int:
    end, calls = time.perf_counter() + seconds, 0
    while calls == 0 or (calls < _MAX_CALLS and time.perf_counter() < end):
        model.infer(inputs)
        calls += 1
    return calls


def _from_engine(
    model: Model, inputs: Values, seconds: float
) -> tuple[int, list[tuple[str, float]]]:
    end, calls = time.perf_counter() + seconds, 0
    times = []
    while calls == 0 or (calls < _MAX_CALLS and time.perf_counter() < end):
        for step in model.explain_flat(inputs).steps:
            name = f"engine::{step.kernel}" if step.kernel else step.operator
            times.append((name, 1e6 * step.seconds))
        calls += 1
    return calls, times


def _from_onnxruntime(events: list[dict[str, Any]]) -> Iterable[tuple[str, float]]:
    start = [event["ts"] for event in events if event["name"] == "model_run"][_WARM_UP_CALLS]
    return [
        (event["args"]["op_name"], event["dur"])
        for event in events
        if event["name"].endswith("_kernel_time")
        and event["ts"] >= start
        and event["args"]["op_name"] not in ("If", "Loop", "Scan")  # Their bodies are listed.
    ]
