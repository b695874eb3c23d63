"""One version of a model, from the moment that its files are found."""

import enum
from dataclasses import dataclass

from jitney.errors import OutOfMemory
from jitney.serving.fingerprints import Fingerprint

# The cause of a failure may not show in its message, so any version gets this many attempts.
_ATTEMPTS = 3
_MAX_SCANS_BETWEEN_ATTEMPTS = 60


class State(enum.Enum):
    """A version moves down this list, or fails. One that has failed may be loaded again."""

    FOUND = enum.auto()
    #: Its files are being hashed and read.
    LOADING = enum.auto()
    #: It is in memory, whole: its files did not change meanwhile. The service now warms it up.
    CHECKED = enum.auto()
    SERVING = enum.auto()
    RETIRED = enum.auto()
    FAILED = enum.auto()


@dataclass
class Version:
    """Stands for one content of a version's files. When they change, a new one takes its place."""

    number: int
    files: Fingerprint
    state: State = State.FOUND
    sha256: str = ""
    problem: str | None = None
    attempts: int = 0
    #: The number of the scan at which a failed version is tried again, if it is.
    retry_at: int | None = None
    #: It is an ensemble, which a change to another model may mend. It is tried at every scan.
    awaits_others: bool = False

    def fail(self, error: Exception, scan: int) -> None:
        self.state, self.problem = State.FAILED, str(error)
        self.attempts += 1
        may_pass = self.attempts < _ATTEMPTS or isinstance(
            error, OSError | MemoryError | OutOfMemory
        )
        wait = min(2 ** min(self.attempts, 16), _MAX_SCANS_BETWEEN_ATTEMPTS)
        self.retry_at = scan + 1 if self.awaits_others else scan + wait if may_pass else None

    def is_due(self, scan: int) -> bool:
        """Whether it should be loaded now."""
        may_retry = self.retry_at is not None and scan >= self.retry_at
        return self.state in (State.FOUND, State.RETIRED) or (
            self.state is State.FAILED and may_retry
        )
