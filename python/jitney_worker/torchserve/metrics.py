"""`context.metrics`, which puts a handler's metrics on the server's route /metrics."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from jitney_worker import events

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)


def _kind_of(metric_type: Any) -> str:
    """Takes a member of TorchServe's enumeration ``MetricTypes``, or its value."""
    return str(getattr(metric_type, "value", metric_type)).lower()


def _as_name(text: str) -> str:
    return re.sub(r"[^a-zA-Z0-9_]|^(?=\d)", "_", text)


@functools.lru_cache(maxsize=1024)
def _series(name: str, kind: str, unit: str, labels: tuple[tuple[str, str], ...]) -> events.Series:
    named = {_as_name(key): value for key, value in labels}
    return events.Series(_as_name(name), kind, f"A handler's metric, in {unit}", named, _BUCKETS)


class Metric:
    def __init__(self, name: str, unit: str, dimension_names: Sequence[str], kind: str) -> None:
        self.metric_name, self.unit, self.dimension_names = name, unit, list(dimension_names)
        self._kind = kind

    def add_or_update(
        self, value: float, dimension_values: Sequence[str] = (), request_id: str = ""
    ) -> None:
        labels = tuple(zip(self.dimension_names, map(str, dimension_values), strict=False))
        series = _series(self.metric_name, self._kind, str(self.unit), labels)
        {"counter": series.add, "gauge": series.set, "histogram": series.observe}[self._kind](value)

    def update(self, value: float, request_id: str = "", dimensions: Sequence[Any] = ()) -> None:
        self.add_or_update(value, [dimension.value for dimension in dimensions])


class Metrics:
    """The parameters have TorchServe's names and order. A dimension has ``name`` and ``value``."""

    def __init__(self, model_name: str) -> None:
        self.model_name = model_name
        self._known: dict[tuple[str, str], Metric] = {}

    def add_metric_to_cache(
        self,
        metric_name: str,
        unit: str,
        dimension_names: Sequence[str] = (),
        metric_type: Any = "counter",
    ) -> Metric:
        kind = _kind_of(metric_type)
        self._known[metric_name, kind] = metric = Metric(metric_name, unit, dimension_names, kind)
        return metric

    def get_metric(self, metric_name: str, metric_type: Any = "counter") -> Metric:
        """TorchServe reads more metrics from metrics.yaml. Here they get the usual labels."""
        known = self._known.get((metric_name, _kind_of(metric_type)))
        return known or self.add_metric_to_cache(
            metric_name, "units", ["ModelName", "Level"], metric_type
        )

    def add_metric(
        self,
        name: str,
        value: float,
        unit: str,
        idx: object = None,
        dimensions: Sequence[Any] | None = None,
        metric_type: Any = "counter",
    ) -> None:
        labels = {d.name: d.value for d in dimensions or ()}
        labels = labels | {"ModelName": self.model_name, "Level": "Model"} | labels
        metric = self.add_metric_to_cache(name, unit, list(labels), metric_type)
        metric.add_or_update(value, list(labels.values()))

    def add_counter(
        self, name: str, value: float, idx: object = None, dimensions: Sequence[Any] | None = None
    ) -> None:
        self.add_metric(name, value, "count", idx, dimensions)

    def add_time(
        self,
        name: str,
        value: float,
        idx: object = None,
        unit: str = "ms",
        dimensions: Sequence[Any] | None = None,
        metric_type: Any = "gauge",
    ) -> None:
        self.add_metric(name, value, unit, idx, dimensions, metric_type)

    add_size = add_time

    def add_percent(
        self,
        name: str,
        value: float,
        idx: object = None,
        dimensions: Sequence[Any] | None = None,
        metric_type: Any = "gauge",
    ) -> None:
        self.add_metric(name, value, "percent", idx, dimensions, metric_type)

    def add_error(self, name: str, value: float, dimensions: Sequence[Any] | None = None) -> None:
        self.add_metric(name, value, "errors", None, dimensions)
