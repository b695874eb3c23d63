"""jitney on Ray Serve, beside a plain deployment and beside one process. It needs wrk."""

import argparse
import json
import os
import signal
import statistics
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

import jitney
import pretrained
import torch
from servers.cluster import ADDRESS, Cluster
from servers.isolation import isolate
from servers.load import JSON, Running, free_port, started
from torch import Tensor, nn
from tuning import mlp

_SECONDS, _ROUNDS, _START_SECONDS = 5, 3, 180
_MLPS = {"Small": (64, 256, 10), "Large": (1024, 2048, 2048, 10)}


def saved(name: str, folder: Path) -> tuple[Path, tuple[Tensor, ...]]:
    if name == "ResNet-50":
        example = (pretrained.crops(1),)
        return pretrained.trace(pretrained.ResNet50, example, folder / "model.pt"), example
    example = (pretrained.windows(pretrained.paragraphs(), 1, 128),)
    return pretrained.trace(pretrained.DistilGpt2, example, folder / "model.pt"), example


def _serve(
    path: Path, width: int, *flags: object, plain: bool = False
) -> AbstractContextManager[Running]:
    port = free_port()
    entry = {"name": "input", "datatype": "FP32", "shape": [1, width], "data": [0.125] * width}
    command: list[object] = [sys.executable, "-m", "jitney_cli", "serve", path, "--port", port]
    if plain:
        command = [
            sys.executable,
            Path(__file__).resolve().parent / "servers/on_ray.py",
            path,
            port,
            ADDRESS,
        ]
    url, body = f"http://127.0.0.1:{port}/v2/models/model/infer", json.dumps({"inputs": [entry]})
    return started([*command, *flags], url, body.encode(), JSON, _START_SECONDS, gently=True)


def _measure(start: AbstractContextManager[Running], connections: int) -> tuple[float, float]:
    """Requests a second under load, and the milliseconds that a lone one takes."""
    with start as server:
        server.load(connections, 2)
        loaded = [server.load(connections, _SECONDS) for _ in range(_ROUNDS)]
        return statistics.median(run.rate for run in loaded), server.load(1, 3).median_ms


def _row(label: str, figures: tuple[float, float]) -> None:
    print(f"| {label} | {figures[0]:,.1f} | {figures[1]:.2f} ms |", flush=True)


def overhead(folder: Path, cluster: Cluster) -> None:
    print("| Server | A second, 64 connections | Alone |\n|---|--:|--:|")
    for name, widths in _MLPS.items():
        jitney.save(mlp(*widths), path := folder / "model.pt", torch.randn(1, widths[0]))
        _row(f"{name}, one process", _measure(_serve(path, widths[0]), 64))
        _row(f"{name}, `--ray`", _measure(_serve(path, widths[0], "--ray", ADDRESS), 64))
        for way in ("application", "0", "0.005"):
            label = "`application()`" if way == "application" else f"`@serve.batch`, wait {way} s"
            _row(f"{name}, {label}", _measure(_serve(path, widths[0], way, plain=True), 64))


class Tower(nn.Module):
    """About 60 ms on a core, with little to send: a row of numbers becomes a picture inside."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Conv2d(128, 128, 5, padding=2) for _ in range(6)))

    def forward(self, input: Tensor) -> Tensor:
        features: Tensor = self.layers(input[:, :, None, None].expand(-1, -1, 32, 32))
        return features.mean((2, 3))


def scale(folder: Path, cluster: Cluster) -> None:
    jitney.save(Tower(), path := folder / "model.pt", torch.randn(1, 128))
    print("| One thread each | A second, 8 connections | Alone |\n|---|--:|--:|")
    for count in (1, 2):
        _row(
            f"Replicas: {count}",
            _measure(_serve(path, 128, "--ray", ADDRESS, "--replicas", count), 8),
        )
    for count in (1, 2):
        jitney.split(path, folder / "stages", count)
        _row(f"Stages: {count}", _measure(_serve(folder / "stages", 128, "--ray", ADDRESS), 8))


@contextmanager
def _longest_wait(server: Running) -> Iterator[list[float]]:
    waits, done = [0.0], threading.Event()

    def ask() -> None:
        while not done.wait(0.02):
            start = time.monotonic()
            server.ask()
            waits.append(time.monotonic() - start)

    thread = threading.Thread(target=ask)
    thread.start()
    yield waits
    alive = thread.is_alive()
    done.set()
    thread.join()
    if not alive:
        raise RuntimeError("a request failed")


def recovery(folder: Path, cluster: Cluster) -> None:
    jitney.save(mlp(*_MLPS["Small"]), path := folder / "model.pt", torch.randn(1, 64))
    print("| Killed | Replicas | Longest wait |\n|---|--:|--:|")
    for count, what in [(2, "replica"), (1, "replica"), (2, "node")]:
        flags = "--ray", ADDRESS, "--replicas", count
        with _serve(path, 64, *flags) as server, _longest_wait(server) as waits:
            victim, worker = next(iter(cluster.replicas("Replica").items()))
            start = time.monotonic()
            cluster.kill(worker) if what == "node" else os.kill(victim, signal.SIGKILL)
            while len(cluster.replicas("Replica").keys() - {victim}) < count:
                time.sleep(0.1)
            begun = time.monotonic() - start
            server.ask()
            time.sleep(5)
        print(
            f"| A {what} | {count} | {max(waits):.2f} s; a new replica began after {begun:.0f} s |"
        )


def stages(folder: Path) -> None:
    print("| Model | Stages' times | Slowest over the mean | Obstacle |\n|---|---|--:|---|")
    for name in ("ResNet-50", "distilgpt2"):
        path, example = saved(name, folder)
        report = jitney.split(path, folder / "stages", 4, "time", example)
        times = ", ".join(f"{1e3 * stage.seconds:.1f}" for stage in report.stages)
        print(f"| {name} | {times} ms | {report.imbalance - 1:.0%} | {report.obstacle or ''} |")


def main() -> None:
    on_ray = {suite.__name__: suite for suite in (overhead, scale, recovery)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=[*on_ray, "stages"])
    suite = parser.parse_args().suite
    warnings.simplefilter("ignore")
    if suite in on_ray:
        isolate()
    with tempfile.TemporaryDirectory() as name:
        if suite == "stages":
            return stages(Path(name))
        with closing(Cluster(Path(name))) as cluster:
            return on_ray[suite](Path(name), cluster)


if __name__ == "__main__":
    main()
