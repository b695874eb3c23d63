"""Sends log lines and metrics to the server, from any thread and at any time."""

import json
import logging
import math
import os
import re
import threading
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_PIPE = 5
_MAX_MESSAGE = 8000
_NAME = re.compile(r"[a-zA-Z_][a-zA-Z0-9_]*")
_OWN_FOLDER = str(Path(__file__).parent)
_lock = threading.Lock()
_quotes_clients = False


class _ToServer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log(record.levelname.lower().replace("critical", "error"), self.format(record))


def begin(quotes_clients: bool) -> None:
    """``quotes_clients`` tells whether the log may hold what a client sent."""
    global _quotes_clients
    _quotes_clients = quotes_clients
    os.set_inheritable(_PIPE, False)
    logging.basicConfig(level=logging.INFO, handlers=[_ToServer()], format="%(message)s")


def _send(*event: Any) -> None:
    line = json.dumps(event, ensure_ascii=False).encode(errors="replace") + b"\n"
    with _lock:
        while line:
            line = line[os.write(_PIPE, line) :]


def as_text(value: object) -> str:
    """Triton takes bytes wherever it takes text, and models pass on what they read from tensors."""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def log(level: str, message: object) -> None:
    _send("log", level, as_text(message)[:_MAX_MESSAGE])


def _place_of(error: BaseException) -> str:
    """Where it was raised, from the outermost of users' frames in."""
    frames = [
        f"{Path(frame.filename).name}:{frame.lineno}"
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(
            (_OWN_FOLDER, "<", str(Path(logging.__file__).parents[1] / "importlib"))
        )
    ]
    frames = frames if len(frames) <= 6 else [*frames[:3], "...", *frames[-2:]]
    return f" (at {' > '.join(frames)})" if frames else ""


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def log_exception(action: str, error: BaseException) -> None:
    what = describe(error) if _quotes_clients else type(error).__name__
    hint = "" if _quotes_clients else "; --log-requests all adds its message"
    log("error", f"{action} raised {what}{_place_of(error)}{hint}")


class Refusal(Exception):
    """The model cannot be served, for the reason in the message."""


def describe_load_error(error: Exception) -> str:
    if isinstance(error, Refusal):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and error.name:
        fix = (
            "install jitney's extra 'torchserve'"
            if error.name == "ts"
            else "install it beside jitney, which never installs a model's requirements"
        )
        return f"it imports '{error.name}', which is not installed{_place_of(error)}; {fix}"
    return f"its Python code raised {describe(error)}{_place_of(error)}"


class Series:
    """One metric with fixed labels, on the server's route /metrics."""

    def __init__(
        self,
        name: str,
        kind: str,
        description: str,
        labels: Mapping[str, object],
        buckets: Sequence[float] = (),
    ) -> None:
        for word in (name.replace(":", "_"), *labels):
            if not _NAME.fullmatch(word):
                raise ValueError(f"'{word}' is no name for a metric or a label in Prometheus")
        if name.startswith(("jitney_", "process_resident_")):
            raise ValueError(f"the metric '{name}' would clash with the server's own; rename it")
        self._name, self._buckets = name, [*sorted(buckets), math.inf]
        self._family = name, kind, description.replace("\\", r"\\").replace("\n", r"\n")
        self._labels = [f'{key}="{_escaped(labels[key])}"' for key in sorted(labels)]

    def _series(self, suffix: str = "", *more: str) -> str:
        labels = ",".join([*self._labels, *more])
        return f"{self._name}{suffix}{{{labels}}}" if labels else f"{self._name}{suffix}"

    def _update(self, adds: bool, values: dict[str, float]) -> None:
        if not all(map(math.isfinite, values.values())):
            raise ValueError(f"the metric '{self._name}' takes only finite numbers")
        _send("metric", *self._family, adds, values)

    def add(self, value: float) -> None:
        self._update(True, {self._series(): float(value)})

    def set(self, value: float) -> None:
        self._update(False, {self._series(): float(value)})

    def observe(self, value: float) -> None:
        bounds = {"+Inf" if b == math.inf else repr(float(b)): b for b in self._buckets}
        counts = {
            self._series("_bucket", f'le="{le}"'): float(value <= b) for le, b in bounds.items()
        }
        self._update(True, counts | {self._series("_sum"): float(value), self._series("_count"): 1})


def _escaped(value: object) -> str:
    return str(value).replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
