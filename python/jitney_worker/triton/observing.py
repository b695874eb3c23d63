"""Triton's logger and custom metrics."""

from collections.abc import Mapping, Sequence

from jitney_worker import events
from jitney_worker.triton.errors import TritonModelException


class Logger:
    INFO, WARNING, ERROR, VERBOSE = "info", "warning", "error", "verbose"

    @staticmethod
    def log(message: str, level: str = "info") -> None:
        if level != Logger.VERBOSE:
            events.log(level, message)

    @staticmethod
    def log_info(message: str) -> None:
        Logger.log(message, Logger.INFO)

    @staticmethod
    def log_warn(message: str) -> None:
        Logger.log(message, Logger.WARNING)

    @staticmethod
    def log_error(message: str) -> None:
        Logger.log(message, Logger.ERROR)

    @staticmethod
    def log_verbose(message: str) -> None:
        Logger.log(message, Logger.VERBOSE)


class MetricFamily:
    COUNTER, GAUGE, HISTOGRAM = "counter", "gauge", "histogram"

    def __init__(self, name: str, description: str, kind: str) -> None:
        if kind not in (self.COUNTER, self.GAUGE, self.HISTOGRAM):
            raise TritonModelException("a metric's kind is COUNTER, GAUGE or HISTOGRAM")
        self._name, self._description, self._kind = name, description, kind

    def Metric(
        self, labels: Mapping[str, str] | None = None, buckets: Sequence[float] | None = None
    ) -> "Metric":
        series = events.Series(
            self._name, self._kind, self._description, labels or {}, buckets or ()
        )
        return Metric(self._kind, series)


class Metric:
    def __init__(self, kind: str, series: events.Series) -> None:
        self._kind, self._series, self._value = kind, series, 0.0
        if kind != MetricFamily.HISTOGRAM:
            series.add(0)

    def _require(self, action: str, *kinds: str) -> None:
        if self._kind not in kinds:
            raise TritonModelException(f"a {self._kind} has no {action}")

    def increment(self, value: float) -> None:
        self._require("increment()", MetricFamily.COUNTER, MetricFamily.GAUGE)
        if value < 0:
            self._require("negative increment", MetricFamily.GAUGE)
        self._series.add(value)
        self._value += value

    def set(self, value: float) -> None:
        self._require("set()", MetricFamily.GAUGE)
        self._series.set(value)
        self._value = value

    def observe(self, value: float) -> None:
        self._require("observe()", MetricFamily.HISTOGRAM)
        self._series.observe(value)

    def value(self) -> float:
        """Counts only what this object has done. The server shows the sum over all instances."""
        self._require("value()", MetricFamily.COUNTER, MetricFamily.GAUGE)
        return self._value
