"""Runs the checks on a range of seeds, and shrinks the models that fail."""

import collections
import multiprocessing
import signal
import tempfile
import warnings
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path

from differential.calls import calls_of, inputs_of
from differential.checks import CHECKS
from differential.generating import generate
from differential.judging import answers, original

SECONDS_PER_SEED = 300


def misfits_an_lstm(program, make):
    """A trace leaves out nn.LSTM's check of its input's width. torch then reads the weights at
    wrong offsets, or past their end, so there is no answer to compare with. jitney refuses."""
    if not program.traced or "nn.LSTM" not in program.text():
        return False
    try:
        program.module()(*make())
    except Exception as error:
        return "must be equal to input_size" in str(error)
    return False


def run(what, program, seed, only=None):
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "model.pt")
        try:
            program.save(seed, path)
            original(path)
        except Exception as error:
            return [("", "not_torchscript", str(error).strip()[:200])]
        calls = [
            (label, make)
            for label, make in calls_of(program.shape, seed)
            if only in (None, label) and not misfits_an_lstm(program, make)
        ]
        try:
            return list(CHECKS[what](path, inputs_of(program.shape, seed), calls))
        except Exception as error:
            return [("example", "WRONG_EXCEPTION", f"{type(error).__name__}: {error}"[:400])]


def minimise(what, program, seed, label, verdict):
    for candidate in program.smaller():
        if any(found == verdict for _, found, _ in run(what, candidate, seed, label)):
            return minimise(what, candidate, seed, label, verdict)
    return program


def check_seed(what, seed):
    """The count of each verdict, and a report of the first mismatch, which is empty if none."""
    warnings.simplefilter("ignore")
    signal.alarm(SECONDS_PER_SEED)  # Ends this worker, which then counts as a crash.
    program = generate(seed)
    results = run(what, program, seed)
    counts = collections.Counter(verdict for _, verdict, _ in results)
    for label, verdict, seen in results:
        if verdict.startswith("WRONG"):
            program = minimise(what, program, seed, label, verdict)
            how = "traced" if program.traced else "scripted"
            heading = f"seed {seed}, {how} on {program.shape}, {label}: {verdict} {seen}"
            return counts, f"{heading}\n{program.text()}"
    return counts, ""


def run_torch_alone(seed):
    warnings.simplefilter("ignore")
    program = generate(seed)
    with tempfile.TemporaryDirectory() as folder:
        program.save(seed, path := str(Path(folder) / "model.pt"))
        for label, make in calls_of(program.shape, seed):
            answers(path, label, make, 2)


def explain_crash(seed):
    """torch's own kernels crash on a few models, which then have no answer to compare with."""
    with _worker() as pool:
        if isinstance(pool.submit(run_torch_alone, seed).exception(), BrokenProcessPool):
            return collections.Counter(["torch_crashes"]), ""
    return collections.Counter(["CRASH"]), f"seed {seed}: a crash or a hang"


def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def check_seeds(what, seeds):
    """Yields check_seed() for each, from a worker process, so that a crash costs only its seed."""
    pending = collections.deque(seeds)
    while pending:
        with _worker() as pool:
            try:
                while pending:
                    yield pool.submit(check_seed, what, pending[0]).result()
                    pending.popleft()
            except BrokenProcessPool:
                yield explain_crash(pending.popleft())
