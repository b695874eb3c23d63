"""Builds, checks and times the candidates, and writes a folder with the fastest."""

import json
import pickle
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from os import fspath
from pathlib import Path
from typing import Any

from jitney._native import thread_budget
from jitney.bench.calls import rows_of
from jitney.common import folders
from jitney.common.files import StrPath, atomic_folder, paths
from jitney.common.scratch import scratch_folder
from jitney.errors import Error, ModelWarning
from jitney.model.formats.examples import copy_for_sharing
from jitney.model.preparing import prepare
from jitney.model.reference import Reference
from jitney.model.saving import flat_example
from jitney.model.sources import ModelSource, files_of, load_as_torchscript
from jitney.quantization.report import Data
from jitney.tuning.candidates import ORIGINAL, Job, Recipe, recipes
from jitney.tuning.report import Candidate, Report
from jitney.tuning.subprocesses import CandidateProcess, Dropped
from jitney.tuning.timing import Entry, SettingSearch
from jitney.verify.probes import Axis

GOALS = ("latency", "throughput")


def optimize(
    path: ModelSource,
    folder: StrPath,
    example_inputs: Any = None,
    *,
    example: Mapping[str, Any] | None = None,
    free: Mapping[Axis, str] | None = None,
    goal: str = "latency",
    p99: float | None = None,
    max_error: float | None = None,
    calibrate: bool = True,
    store_example: bool | None = None,
    time_limit: float = 300.0,
    skip: Sequence[str] = (),
    device: str = "cpu",
    op_libraries: Iterable[StrPath] = (),
    method: str | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> Report:
    """Tries each way to run a model, checks it against the original, and writes a folder with the
    fastest, for :func:`jitney.load` and ``jitney serve``.

    Args:
        path: A module, a ``torch.export`` program, or a file of either kind.
        example_inputs: A tuple of the method's arguments, or the only one. By default, the example
            that the file stores.
        example: Instead of ``example_inputs``, inputs under the signature's flat names.
        free: The example's free dimensions, as for :func:`jitney.prepare`.
        goal: ``latency`` times the example alone; ``throughput`` fills every core with batches.
        p99: Seconds within which 99% of requests must be answered.
        max_error: Allows lossy candidates whose relative error on the example is within this.
        calibrate: Whether the example is real data, which quantization can learn from.
        store_example: As for :func:`jitney.save`. By default the folder holds only generated data,
            also in its copy of the original.
        time_limit: Seconds in which a candidate must be built and checked.
        skip: Candidates not to try, by the start of their names: ``aot``, ``onnx``.
        progress: Called with a description of each step.
    """
    if goal not in GOALS:
        raise Error(f"goal is {goal!r}; use {' or '.join(GOALS)}")
    for name, value in {"p99": p99, "max_error": max_error, "time_limit": time_limit}.items():
        if value is not None and not 0 < value <= 1e6:
            raise Error(f"{name} is {value}; it must be positive, and at most a million")
    libraries = tuple(fspath(library.resolve()) for library in paths(op_libraries))
    progress("Loading")
    with ExitStack() as stack:
        file, original = load_as_torchscript(
            stack, path, "optimize", example_inputs, None, libraries, method, device
        )
        given = dict(example or flat_example(original, example_inputs))
        if original.signature.inputs and not (given or original.example):
            raise Error("the model stores no example; pass example_inputs, or --input")
        (named,) = files_of(path) or [file]
        target = stack.enter_context(atomic_folder(folder, folders.OPTIMIZED, named, libraries))
        scratch = stack.enter_context(scratch_folder(target))
        source = target / folders.ORIGINAL
        # When a folder is optimized again, its original.pt is the only copy, so keep it as it is.
        own = folders.is_original_of(Path(folder), file)
        copy_for_sharing(original, file, source, True if own else store_example)
        if given:
            source = scratch / "model.pt"
            learnt = prepare(
                file, source, given, free=free, store_example=store_example, method=method
            )
            original = original.with_signature(learnt, given)
        data: Data = "stored example" if not given else "samples" if calibrate else "generated data"
        job = Job(
            source,
            original.method_name,
            libraries,
            device,
            original.example,
            data == "samples",
            store_example,
        )
        (scratch / "reference").write_bytes(pickle.dumps((Reference.of(original), source)))

        by_name = {
            r.name: r for r in recipes(original, job.on_cpu, bool(max_error), method is not None)
        }
        candidates = _Candidates(job, scratch, max_error or 0)
        for name, recipe in by_name.items():
            if name != ORIGINAL and name.lower().startswith(tuple(map(str.lower, skip))):
                recipe = replace(recipe, skip_reason="it was skipped")
            if recipe.base and recipe.base not in candidates.processes and not recipe.skip_reason:
                recipe = replace(recipe, skip_reason=f"it needs the dropped {recipe.base}")
            if recipe.skip_reason:
                candidates.rows[name] = Candidate(name, recipe.skip_reason)
                continue
            progress(f"Building {name}")
            candidates.build(recipe, stack.enter_context(closing(CandidateProcess(time_limit))))

        rows = candidates.rows
        search = SettingSearch(candidates.processes, goal, p99, job.on_cpu)
        best = search.run(thread_budget(), rows_of(original.signature, job.example), progress)
        for name, why in search.dropped.items():
            rows[name] = replace(rows[name], dropped=why)
        if ORIGINAL not in best:
            raise Error(f"the original cannot be timed: {rows[ORIGINAL].dropped}")
        for name, entry in best.items():
            rows[name] = _timed(rows[name], entry, search.cost(best[ORIGINAL]) / search.cost(entry))
        winner = search.best_of(list(best.values()))
        if not search.meets_bound(winner):
            warnings.warn(
                f"no candidate meets the bound on p99; {winner.name} comes closest",
                ModelWarning,
                stacklevel=2,
            )
        kept = [file.replace(target / file.name).name for file in candidates.files[winner.name]]
        identity = folders.identity(Path(folder), named)
        manifest = _manifest(identity, job, goal, by_name[winner.name], winner, kept)
        (target / folders.OPTIMIZED).write_text(json.dumps(manifest, indent=2) + "\n")
    return Report(fspath(folder), goal, rows[winner.name], tuple(rows.values()), data)


class _Candidates:
    """Builds candidates. ``processes`` holds those that were built and passed the check."""

    def __init__(self, job: Job, scratch: Path, max_error: float) -> None:
        self._job, self._scratch, self._max_error = job, scratch, max_error
        self.rows: dict[str, Candidate] = {}
        self.processes: dict[str, CandidateProcess] = {}
        self.files: dict[str, list[Path]] = {}

    def build(self, recipe: Recipe, process: CandidateProcess) -> None:
        name, job, row = recipe.name, self._job, Candidate(recipe.name)
        if recipe.base:
            job, row = replace(job, source=self.files[recipe.base][0]), self.rows[recipe.base]
        place = Path(tempfile.mkdtemp(dir=self._scratch)) / f"model{recipe.suffix}"
        try:
            loss, self.files[name] = process.call(
                "build",
                job,
                recipe,
                place if recipe.build else job.source,
                self._scratch / "reference",
            )
            size = sum(file.stat().st_size for file in self.files[name])
            measured: Any = row if (row.error or 0) > loss.error else loss
            self.rows[name] = Candidate(
                name,
                error=measured.error,
                bytes=size,
                choices=measured.choices,
                changed_choices=measured.changed_choices,
            )
            if recipe.lossy and not loss.error <= self._max_error:
                raise Dropped(f"its error is over {self._max_error:g}")
            self.processes[name] = process
        except Dropped as reason:
            process.close()
            self.rows[name] = replace(self.rows.get(name, Candidate(name)), dropped=str(reason))


def _timed(row: Candidate, entry: Entry, speedup: float) -> Candidate:
    return replace(
        row,
        setting=entry.setting,
        median=entry.median,
        p99=entry.p99,
        throughput=entry.throughput,
        speedup=speedup,
    )


def _manifest(
    identity: dict[str, Any], job: Job, goal: str, recipe: Recipe, winner: Entry, files: list[str]
) -> dict[str, Any]:
    cores, setting = thread_budget(), winner.setting
    return {
        "version": folders.VERSION,
        **identity,
        "method": job.method,
        "original": folders.ORIGINAL,
        "winner": {
            "name": recipe.name,
            "file": files[0],
            "optimize": recipe.optimize,
            "precision": recipe.precision,
            "needs": recipe.needs,
        },
        "goal": goal,
        "cores": cores,
        "workers": cores // setting.threads if job.on_cpu else None,
        # ``None`` lets a single call use every core. Set a limit only if fewer threads were faster.
        "threads": setting.threads if goal == "latency" and setting.threads < cores else None,
        "max_batch_size": setting.batch_size,
        "files": sorted({folders.ORIGINAL, *files}),
    }
