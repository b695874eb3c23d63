"""The latency and throughput of one benchmark run."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

# A run continues past its duration until it has this many answers.
MIN_CALLS = 5


@dataclass(frozen=True)
class Measurement:
    batch_size: int
    concurrency: int
    #: The target rate, in requests a second. If ``None``, each request follows the previous answer.
    rate: float | None
    #: Successful requests. Failures count in no other figure.
    requests: int
    failures: int
    requests_per_second: float
    rows_per_second: float
    #: Latencies in seconds. At a fixed rate they count from a request's scheduled time.
    mean: float
    p50: float
    p90: float
    p99: float
    max: float
    #: Reasons to doubt the figures.
    warnings: tuple[str, ...]


@dataclass
class Timings:
    latencies: list[float] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    seconds: float = 0.0
    #: Why the load generator was the limit, if it was.
    limit: str | None = None

    def summary(self, batch_size: int, concurrency: int, rate: float | None) -> Measurement:
        times, achieved = sorted(self.latencies), len(self.latencies) / self.seconds
        notes = [f"the load generator is the limit: {self.limit}"] if self.limit else []
        if self.failures:
            notes.append(f"{len(self.failures)} requests failed, the first with {self.failures[0]}")
        if rate and not self.limit and achieved < 0.95 * rate:
            notes.append(f"{rate:g} a second were due, and the queue grew throughout")
        return Measurement(
            batch_size,
            concurrency,
            rate,
            len(times),
            len(self.failures),
            achieved,
            achieved * batch_size,
            statistics.fmean(times),
            percentile(times, 50),
            percentile(times, 90),
            percentile(times, 99),
            times[-1],
            tuple(notes),
        )


def percentile(ordered: Sequence[float], percent: float) -> float:
    """The nearest-rank percentile, which is always a time that was measured."""
    return ordered[math.ceil(len(ordered) * percent / 100) - 1]
