"""What :func:`jitney.optimize` found."""

from dataclasses import dataclass

from jitney.quantization.report import Data


@dataclass(frozen=True)
class Setting:
    #: Calls that run at once, and the threads of each.
    workers: int
    threads: int
    #: The rows of a call. ``None`` for the example as it is.
    batch_size: int | None


@dataclass(frozen=True)
class Candidate:
    name: str
    #: Why it is out. Then the rest may be unknown.
    dropped: str | None = None
    #: Of its written file against the original, as :attr:`jitney.verify.comparison.Loss.error`.
    error: float | None = None
    bytes: int | None = None
    #: Its best setting, at which the next four were measured.
    setting: Setting | None = None
    #: Seconds for a call.
    median: float | None = None
    p99: float | None = None
    #: Rows a second.
    throughput: float | None = None
    #: Over the original at its own best setting.
    speedup: float | None = None
    #: For an output of scores: the rows measured, and those whose largest value has moved.
    choices: int = 0
    changed_choices: int = 0


@dataclass(frozen=True)
class Report:
    folder: str
    goal: str
    winner: Candidate
    #: The original comes first.
    candidates: tuple[Candidate, ...]
    #: What the errors were measured on.
    measured_on: Data = "samples"
