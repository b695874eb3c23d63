"""What :func:`jitney.optimize` found."""

from dataclasses import dataclass

from jitney.quantization.report import Data


@dataclass(frozen=True)
class Setting:
    #: How many calls run at once, and how many threads each uses.
    workers: int
    threads: int
    #: The batch size of a call, or ``None`` for the example's own.
    batch_size: int | None


@dataclass(frozen=True)
class Candidate:
    name: str
    #: Why the candidate was dropped, if it was. The other fields may then be ``None``.
    dropped: str | None = None
    #: The relative error of the candidate's file against the original.
    error: float | None = None
    bytes: int | None = None
    #: The candidate's best setting, at which the next four fields were measured.
    setting: Setting | None = None
    #: The latency of a call, in seconds.
    median: float | None = None
    p99: float | None = None
    #: Rows a second.
    throughput: float | None = None
    #: The speed-up over the original, which also runs at its best setting.
    speedup: float | None = None
    #: For an output of class scores: the rows measured, and how many changed their top class.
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
