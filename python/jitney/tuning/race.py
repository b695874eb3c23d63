"""Times candidates and their settings in turns, so that a noisy moment costs all of them alike."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from jitney.bench.measurement import percentile
from jitney.tuning.report import Setting
from jitney.tuning.trial import Dropped, Trial

_BATCH_SIZES = (1, 4, 16, 64)
_TURN_SECONDS = 0.06
#: Rounds, and how much slower than the best an entry may then be and stay in the race.
_HEATS = ((2, 1.6), (4, 1.25), (7, 1.0))
# Larger batches are tried while the next is likely to take less than this.
_MAX_CALL_SECONDS = 2.0
# Costs closer than this are equal, and the smaller batch then answers sooner.
_NOISE = 1.02


@dataclass(eq=False)
class Entry:
    name: str
    setting: Setting
    rows: int
    turns: list[list[float]] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(map(statistics.median, self.turns))

    @property
    def throughput(self) -> float:
        return (
            self.setting.workers * self.rows / statistics.median(map(statistics.fmean, self.turns))
        )

    @property
    def p99(self) -> float:
        return percentile(sorted(call for turn in self.turns for call in turn), 99)


class Race:
    """``dropped`` says why each candidate that failed on the way is out."""

    def __init__(
        self, trials: dict[str, Trial], goal: str, p99: float | None, on_cpu: bool = True
    ) -> None:
        self._trials, self._goal, self._on_cpu = trials, goal, on_cpu
        # Under full load, a request may wait for one call before its own.
        self._bound = None if p99 is None else p99 / (1 if goal == "latency" else 2)
        self._entries: list[Entry] = []
        self.dropped: dict[str, str] = {}

    def cost(self, entry: Entry) -> float:
        return entry.median if self._goal == "latency" else 1 / entry.throughput

    def meets_bound(self, entry: Entry) -> bool:
        return self._bound is None or entry.p99 <= self._bound

    def run(self, cores: int, rows: int, progress: Callable[[str], None]) -> dict[str, Entry]:
        """The best entry of each candidate. ``rows`` are the example's."""
        for name in self._trials:
            progress(f"Timing {name}")
            try:
                self._enter(name, cores, rows)
            except Dropped as reason:
                self.dropped[name] = str(reason)
        for rounds, margin in _HEATS:
            progress(f"Timing {len(self._entries)} settings in turns")
            for _ in range(rounds):
                for entry in self._entries:
                    try:
                        self._take_turn(entry)
                    except Dropped as reason:
                        self.dropped[entry.name] = str(reason)
            alive = [entry for entry in self._entries if entry.name not in self.dropped]
            best = {e.name: self.best_of([x for x in alive if x.name == e.name]) for e in alive}
            limit = margin * self.cost(self.best_of(alive)) if alive else 0
            self._entries = [e for e in alive if e is best[e.name] or self.cost(e) <= limit]
        return best

    def best_of(self, entries: Sequence[Entry]) -> Entry:
        """Where none meets the bound, the one that comes closest."""
        within = [entry for entry in entries if self.meets_bound(entry)]
        if not within:
            return min(entries, key=lambda entry: entry.p99)
        least = min(map(self.cost, within))
        level = [entry for entry in within if self.cost(entry) <= _NOISE * least]
        return min(level, key=lambda entry: (entry.rows, self.cost(entry)))

    def _enter(self, name: str, cores: int, rows: int) -> None:
        batches = self._goal == "throughput" and self._trials[name].call("batches")
        # A GPU does not use the host's threads: their counts would tie, and all stay in the race.
        for threads in _thread_counts(cores) if self._on_cpu else [cores]:
            workers = 1 if self._goal == "latency" else cores // threads
            for size in _BATCH_SIZES if batches else [None]:
                entry = Entry(name, Setting(workers, threads, size), size or rows)
                self._take_turn(entry)
                self._entries.append(entry)
                if 4 * entry.median > _MAX_CALL_SECONDS or entry.median > (self._bound or 1e9):
                    break

    def _take_turn(self, entry: Entry) -> None:
        if entry.name not in self.dropped:
            entry.turns.append(self._trials[entry.name].call("time", entry.setting, _TURN_SECONDS))


def _thread_counts(cores: int) -> Iterator[int]:
    yield from (2**power for power in range((cores - 1).bit_length()))
    yield cores
