"""Times candidates and their settings in alternation, so that noise affects them all alike."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from jitney.bench.measurement import percentile
from jitney.tuning.report import Setting
from jitney.tuning.subprocesses import CandidateProcess, Dropped

_BATCH_SIZES = (1, 4, 16, 64)
_ROUND_SECONDS = 0.06
#: For each phase: its number of rounds, and how many times slower than the best an entry may be and
#: still go on to the next phase.
_PHASES = ((2, 1.6), (4, 1.25), (7, 1.0))
# The next batch size is tried only if a call is likely to take less than this.
_MAX_CALL_SECONDS = 2.0
# Costs within this ratio count as equal. The smaller batch then wins, as it answers sooner.
_TIE_RATIO = 1.02


@dataclass(eq=False)
class Entry:
    name: str
    setting: Setting
    rows: int
    #: The latencies of the calls in each round.
    rounds: list[list[float]] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(map(statistics.median, self.rounds))

    @property
    def throughput(self) -> float:
        return (
            self.setting.workers * self.rows / statistics.median(map(statistics.fmean, self.rounds))
        )

    @property
    def p99(self) -> float:
        return percentile(sorted(call for calls in self.rounds for call in calls), 99)


class SettingSearch:
    """Finds each candidate's best setting. ``dropped`` maps failed candidates to the reason."""

    def __init__(
        self,
        processes: dict[str, CandidateProcess],
        goal: str,
        p99: float | None,
        on_cpu: bool = True,
    ) -> None:
        self._processes, self._goal, self._on_cpu = processes, goal, on_cpu
        # Under full load, a request may wait for one call before its own.
        self._bound = None if p99 is None else p99 / (1 if goal == "latency" else 2)
        self._entries: list[Entry] = []
        self.dropped: dict[str, str] = {}

    def cost(self, entry: Entry) -> float:
        return entry.median if self._goal == "latency" else 1 / entry.throughput

    def meets_bound(self, entry: Entry) -> bool:
        return self._bound is None or entry.p99 <= self._bound

    def run(self, cores: int, rows: int, progress: Callable[[str], None]) -> dict[str, Entry]:
        """Returns the best entry of each candidate. ``rows`` is the example's batch size."""
        for name in self._processes:
            progress(f"Timing {name}")
            try:
                self._add_entries(name, cores, rows)
            except Dropped as reason:
                self.dropped[name] = str(reason)
        for rounds, margin in _PHASES:
            progress(f"Timing {len(self._entries)} settings in alternation")
            for _ in range(rounds):
                for entry in self._entries:
                    try:
                        self._time_once(entry)
                    except Dropped as reason:
                        self.dropped[entry.name] = str(reason)
            alive = [entry for entry in self._entries if entry.name not in self.dropped]
            best = {e.name: self.best_of([x for x in alive if x.name == e.name]) for e in alive}
            limit = margin * self.cost(self.best_of(alive)) if alive else 0
            self._entries = [e for e in alive if e is best[e.name] or self.cost(e) <= limit]
        return best

    def best_of(self, entries: Sequence[Entry]) -> Entry:
        """The fastest entry within the p99 bound, or else the one with the lowest p99."""
        within = [entry for entry in entries if self.meets_bound(entry)]
        if not within:
            return min(entries, key=lambda entry: entry.p99)
        least = min(map(self.cost, within))
        tied = [entry for entry in within if self.cost(entry) <= _TIE_RATIO * least]
        return min(tied, key=lambda entry: (entry.rows, self.cost(entry)))

    def _add_entries(self, name: str, cores: int, rows: int) -> None:
        batches = self._goal == "throughput" and self._processes[name].call("batches")
        # On a GPU the number of host threads makes no difference, so only one is tried.
        for threads in _thread_counts(cores) if self._on_cpu else [cores]:
            workers = 1 if self._goal == "latency" else cores // threads
            for size in _BATCH_SIZES if batches else [None]:
                entry = Entry(name, Setting(workers, threads, size), size or rows)
                self._time_once(entry)
                self._entries.append(entry)
                if 4 * entry.median > _MAX_CALL_SECONDS or entry.median > (self._bound or 1e9):
                    break

    def _time_once(self, entry: Entry) -> None:
        if entry.name not in self.dropped:
            entry.rounds.append(
                self._processes[entry.name].call("time", entry.setting, _ROUND_SECONDS)
            )


def _thread_counts(cores: int) -> Iterator[int]:
    yield from (2**power for power in range((cores - 1).bit_length()))
    yield cores
