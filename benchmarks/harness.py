"""Times jitney beside its peers, in turns, so that a noisy moment costs all of them alike."""

import ctypes
import functools
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime
import torch
from jitney.bench.calls import wait_until_idle

Work = Callable[[], object]

_ROUNDS = 7


@dataclass(frozen=True)
class Row:
    work: str
    ours: float  # Seconds, like the next two.
    peer: float
    limit: float | None
    peer_name: str
    target: float  # The least ratio of the peer's time to ours.


def measure(
    candidates: Mapping[str, Work], seconds: float = 0.21, least_calls: int = 3
) -> dict[str, float]:
    """The median over rounds of each candidate's median call.

    Each candidate runs for at least ``seconds`` in all, and ``least_calls`` times in each round.
    """
    for work in candidates.values():
        for _ in range(least_calls + 1):
            work()
    rounds: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(_ROUNDS):
        for name, work in candidates.items():
            wait_until_idle()
            calls: list[float] = []
            end = time.perf_counter() + seconds / _ROUNDS
            while len(calls) < least_calls or time.perf_counter() < end:
                start = time.perf_counter()
                work()
                calls.append(time.perf_counter() - start)
            rounds[name].append(statistics.median(calls))
    return {name: statistics.median(times) for name, times in rounds.items()}


def compare(
    work: str, ours: Work, peers: Mapping[str, Work], target: float, limit: Work | float | None
) -> Row:
    """Against the fastest of ``peers``. ``limit`` is a time, or work that takes it."""
    times = measure({"ours": ours, **peers} | ({"limit": limit} if callable(limit) else {}))
    best = min(peers, key=times.__getitem__)
    floor = times["limit"] if callable(limit) else limit
    return Row(work, times["ours"], times[best], floor, best, target)


def onnx_session(model: bytes | Path) -> onnxruntime.InferenceSession:
    """On as many threads as torch has."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin for a short while, as torch's do, rather than through the other turns.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "2000")
    return onnxruntime.InferenceSession(model, options)


def processor_name() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else "CPU"


@functools.cache
def peak_rate(kind: str) -> float:
    """The multiply-adds that one core does in a second, for ``float`` or ``byte``."""
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder) / "peak.so")
        source = str(Path(__file__).with_name("peak.cpp"))
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run(["c++", *flags, source, "-o", library], check=True)
        loop = getattr(ctypes.CDLL(library), f"{kind}_loop")
    loop.restype = ctypes.c_double
    return float(loop()) / measure({"loop": loop})["loop"]
