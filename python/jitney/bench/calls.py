"""Calls a loaded model from threads of this process."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from jitney.bench.measurement import MIN_CALLS, Measurement, Timings
from jitney.common.nested import leaves
from jitney.errors import InputError
from jitney.model import Model
from jitney.model.signature import Signature
from jitney.verify.probes import Axis, Values, resized

# The first calls are slow: they check the graph rewrites and fill caches.
_WARM_UP_CALLS = 3
# Sleeping is no more precise than this, so the last part of a wait spins.
_SPIN_SECONDS = 2e-4
_MAX_ELEMENTS = 2**30


def measure_model(
    model: Model,
    inputs: Values,
    *,
    concurrency: int = 1,
    rate: float | None = None,
    seconds: float = 3.0,
    warm_up: float = 0.5,
) -> Measurement:
    """Calls :meth:`Model.infer` from ``concurrency`` threads, each with its own state."""
    generate_load(model, inputs, concurrency, warm_up, min_calls=_WARM_UP_CALLS)
    timings = generate_load(model, inputs, concurrency, seconds, rate)
    return timings.summary(rows_of(model.signature, inputs), concurrency, rate)


def generate_load(
    model: Model,
    inputs: Values,
    threads: int,
    seconds: float,
    rate: float | None = None,
    min_calls: int = MIN_CALLS,
) -> Timings:
    timings, counter, clock = Timings(), itertools.count(), time.perf_counter
    streams = [model.stream() for _ in range(threads)]
    late: list[float] = []

    def work(stream: Model) -> None:
        # Look these up once: a small model's call takes only as long as a few attribute lookups.
        infer, record = stream.infer, timings.latencies.append
        for index in counter:
            due = clock() if rate is None else start + index / rate
            if index >= min_calls * threads and max(due, clock()) >= start + seconds:
                return
            if rate is not None and due > clock():
                time.sleep(max(0, due - clock() - _SPIN_SECONDS))
                while clock() < due:
                    time.sleep(0)
                late.append(clock() - due)
            outputs = infer(inputs)
            if index == 0 or gpus:
                _wait_for(outputs, gpus)
            record(clock() - due)

    gpus: set[torch.device] = set()
    start = clock()
    if threads == 1:
        work(streams[0])
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(work, streams))
    timings.seconds = clock() - start
    inside = sum(timings.latencies)
    if rate is None and inside < 0.9 * threads * min(seconds, timings.seconds):
        timings.limit = "the calls are so short that Python takes over a tenth of the time"
    elif sum(late) > 0.25 * inside:
        timings.limit = "its threads woke late, which makes over a quarter of the latency"
    return timings


def wait_until_idle() -> None:
    """Waits up to a second for this process to go idle. Idle threads, especially ONNX Runtime's,
    spin for a while and would take a core from the next measurement."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.002:
            return


def _wait_for(outputs: Any, gpus: set[torch.device]) -> None:
    gpus.update(x.device for x in leaves(outputs) if torch.is_tensor(x) and x.is_cuda)
    for device in list(gpus):
        torch.cuda.synchronize(device)


def _batch_axes(signature: Signature, inputs: Values) -> list[Axis]:
    """The inputs' free leading axes. Without a signature, every tensor's first axis counts."""
    shapes = {spec.name: spec.shape for spec in signature.inputs}
    return [
        (name, 0)
        for name, value in inputs.items()
        if torch.is_tensor(value)
        and value.dim() > 0
        and isinstance((shapes.get(name) or "?")[0], str)
    ]


def rows_of(signature: Signature, inputs: Values) -> int:
    return next((len(inputs[name]) for name, _ in _batch_axes(signature, inputs)), 1)


def with_rows(signature: Signature, inputs: Values, rows: int) -> Values:
    axes = _batch_axes(signature, inputs)
    if not axes and rows != 1:
        raise InputError(f"no input has a free leading dimension, so it cannot take {rows} rows")
    if any(len(inputs[name]) == 0 for name, _ in axes):
        raise InputError("an input has no rows to repeat; give one that has")
    if any(inputs[name][0].numel() * rows > _MAX_ELEMENTS for name, _ in axes):
        raise InputError(f"{rows} rows are over the limit of {_MAX_ELEMENTS} elements")
    return resized(inputs, axes, rows)
