"""`jitney serve`, with its default settings, beside other servers at their best for each row.

It needs wrk and h2load, and runs in a network namespace that has only loopback. The peers live in
environments of their own: see docs/performance.md.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import jitney
import torch
from servers.isolation import isolate
from servers.load import Running, free_port, grpc_rate, started
from torch import nn
from tritonclient.grpc import service_pb2

SIZES = {"Small": (64, 256, 10), "Large": (1024, 2048, 2048, 10)}
ROUTES = {"mosec": "inference", "torchserve": "predictions/m", "triton": "v2/models/m/infer"}
# Batch, milliseconds to wait, workers.
BATCHED = [(32, 1, 1), (32, 1, 2), (32, 10, 2)]
LONE = [(1, 1, 1)]
QUEUE = 1024

Start = Callable[[], AbstractContextManager[Running]]


def save_mlp(path: Path, sizes: tuple[int, ...]) -> torch.Tensor:
    layers = [m for pair in pairwise(sizes) for m in (nn.Linear(*pair), nn.ReLU())]
    row = torch.randn(1, sizes[0])
    jitney.save(nn.Sequential(*layers[:-1]), path, row)
    return row


def protocol_body(row: torch.Tensor) -> bytes:
    tensor = {"name": "input", "datatype": "FP32", "shape": row.shape, "data": row[0].tolist()}
    return json.dumps({"inputs": [tensor]}).encode()


def serve(
    path: Path, body: bytes, *flags: object, python: str = sys.executable, **more: Any
) -> AbstractContextManager[Running]:
    port = free_port()
    command = python, "-m", "jitney_cli", "serve", path, "--port", port, *flags
    return started(command, f"http://127.0.0.1:{port}/v2/models/m/infer", body, **more)


def peer(
    python: str, name: str, path: Path, row: torch.Tensor, settings: tuple[int, int, int]
) -> Start:
    def start() -> AbstractContextManager[Running]:
        port = free_port()
        body = (
            protocol_body(row) if name == "triton" else json.dumps({"x": row[0].tolist()}).encode()
        )
        command = (
            python,
            Path(__file__).resolve().parent / "servers/peer.py",
            name,
            path,
            port,
            *settings,
        )
        return started(command, f"http://127.0.0.1:{port}/{ROUTES.get(name, 'predict')}", body)

    return start


def compare(size: str, folder: Path, peers: dict[str, str], seconds: int) -> None:
    path = folder / "m.pt"
    row = save_mlp(path, SIZES[size])
    best: dict[int, tuple[float, str, Start]] = {}
    for name, python in peers.items():
        unbatched = [(1, 1, 2)] if name == "fastapi" else BATCHED
        for connections, settings in [(64, s) for s in unbatched] + [(1, s) for s in LONE]:
            start = peer(python, name, path, row, settings)
            try:
                with start() as server:
                    server.load(connections, 1)
                    result, memory = server.load(connections, 2), server.mebibytes()
            except RuntimeError as error:
                print(f"{name} is left out: {error}", file=sys.stderr)
                break
            label = f"{name} (batch {settings[0]}, wait {settings[1]} ms, workers {settings[2]})"
            print(
                f"{size}, {connections}: {label}: {result.rate:.0f}/s, "
                f"{result.median_ms:.2f} ms, {memory:.0f} MiB",
                file=sys.stderr,
            )
            score = result.rate if connections > 1 else -result.median_ms
            if connections not in best or score > best[connections][0]:
                best[connections] = score, label, start

    for connections in (64, 1):
        with ExitStack() as stack:
            starts = [serve(path, protocol_body(row)), *([best[connections][2]()] if best else [])]
            servers = [stack.enter_context(start) for start in starts]
            for server in servers:
                server.load(connections, 1)
            rounds = [[server.load(connections, seconds) for server in servers] for _ in range(3)]
            figure = "rate" if connections > 1 else "median_ms"
            ours, *theirs = (
                statistics.median(getattr(r, figure) for r in side)
                for side in zip(*rounds, strict=True)
            )
            unit = "{:,.0f} a second" if connections > 1 else "{:.3f} ms"
            ratio = "".join(
                f"{unit.format(t)}, {best[connections][1]} | "
                f"{(ours / t) ** (1 if connections > 1 else -1):.2f}"
                for t in theirs
            )
            print(
                f"| {size}, {connections} connections | {unit.format(ours)} | {ratio} |", flush=True
            )
            if size == "Large" and connections > 1:
                print(
                    f"| Large, memory | {' | '.join(f'{s.mebibytes():.0f} MiB' for s in servers)} |"
                )
                peaks = [ours, *theirs]
                shares = (
                    s.load(4 * QUEUE, 2 * seconds).rate / peak
                    for s, peak in zip(servers, peaks, strict=True)
                )
                print(
                    f"| Large, {4 * QUEUE} connections | "
                    f"{' | '.join(f'{x:.0%} of peak' for x in shares)} |"
                )


def beside_earlier(size: str, folder: Path, python: str) -> None:
    """Many short turns, since a few percent is less than a shared machine drifts in a minute."""
    path = folder / "m.pt"
    body = protocol_body(save_mlp(path, SIZES[size]))
    with serve(path, body) as ours, serve(path, body, python=python) as earlier:
        for connections in (64, 1):
            rounds = [
                [s.load(connections, 1).rate for s in (ours, earlier)[::order]][::order]
                for order in (1, -1) * 11
            ][1:]
            low, ratio, high = statistics.quantiles(a / b for a, b in rounds)
            now, before = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"| {size}, {connections} connections | {now:,.0f} a second | {before:,.0f}, "
                f"the earlier build | {ratio:.2f} (quartiles {low:.2f} to {high:.2f}) |",
                flush=True,
            )


def over_grpc(folder: Path, seconds: int) -> None:
    """Beside a grpcio server that answers at once, without a model."""
    row, port, empty_port = save_mlp(folder / "m.pt", SIZES["Small"]), free_port(), free_port()
    call = service_pb2.ModelInferRequest(model_name="m", raw_input_contents=[row.numpy().tobytes()])
    call.inputs.add(name="input", datatype="FP32", shape=row.shape)
    message = call.SerializeToString()
    script = Path(__file__).resolve().parent / "servers/empty_grpc.py"
    command = [sys.executable, str(script), str(empty_port)]
    with (
        serve(folder / "m.pt", protocol_body(row), "--grpc-port", port),
        subprocess.Popen(command, stdout=subprocess.PIPE) as empty,
    ):
        try:
            if not (empty.stdout and empty.stdout.readline()):
                raise RuntimeError("the empty gRPC server did not start")
            rounds = [
                [grpc_rate(p, message, 64, seconds) for p in (port, empty_port)] for _ in range(3)
            ]
            alone = 1e3 / grpc_rate(port, message, 1, seconds)
        finally:
            empty.kill()
    ours, limit = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"| Small, gRPC | {ours:,.0f} a second; {alone:.2f} ms alone | "
        f"{limit:,.0f}, grpcio alone | {ours / limit:.2f} |"
    )


class Slow(nn.Module):
    def __init__(self, turns: int) -> None:
        super().__init__()
        self.turns, self.layer = turns, nn.Linear(256, 256)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x.repeat(64, 4)
        for _ in range(self.turns):
            y = self.layer(y).tanh()
        return y.sum(0, keepdim=True)


def fair_shares(folder: Path, seconds: int) -> None:
    """The small MLP's rate beside four clients of a model that takes 100 ms on one thread."""
    body = protocol_body(row := save_mlp(folder / "m.pt", SIZES["Small"]))
    torch.set_num_threads(1)
    jitney.save(Slow(100), folder / "slow.pt", row)
    model = jitney.load(folder / "slow.pt")
    turns = round(100 * 0.1 / min(timeit.repeat(lambda: model(row), number=1, repeat=5)))
    jitney.save(Slow(turns), folder / "slow.pt", row)
    with serve(folder / "m.pt", body, folder / "slow.pt") as fast, ThreadPoolExecutor(1) as pool:
        slow = replace(
            fast, url=fast.url.replace("/m/", "/slow/"), body=body.replace(b'"input"', b'"x"')
        )
        slow.load(4, seconds)
        print(
            f"| The slow model alone, 4 connections | {slow.load(4, seconds).rate:.1f} a second |"
        )
        for connections in (1, 64):
            shares = []
            for _ in range(3):
                alone = fast.load(connections, seconds).rate
                neighbour = pool.submit(slow.load, 4, seconds + 1)
                time.sleep(0.5)
                shares.append(
                    (fast.load(connections, seconds).rate / alone, neighbour.result().rate)
                )
            share, slow_rate = map(statistics.median, zip(*shares, strict=True))
            print(
                f"| Small beside it, {connections} connections | {share:.0%} of its rate alone; "
                f"the slow model gives {slow_rate:.1f} a second |",
                flush=True,
            )


def resnet(folder: Path, source: Path, seconds: int) -> None:
    image = torch.randn(1, 3, 224, 224)
    jitney.prepare(source, folder / "m.pt", {"image": image})
    model = jitney.load(folder / "m.pt")

    def in_process(rows: int) -> float:
        batch, count = image.repeat(rows, 1, 1, 1), 0
        model(batch), model(batch)
        start = time.perf_counter()
        while time.perf_counter() < start + seconds:
            count += len(model(batch))
        return count / (time.perf_counter() - start)

    tensor = {
        "name": "image",
        "datatype": "FP32",
        "shape": image.shape,
        "parameters": {"binary_data_size": image.nbytes},
    }
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    headers = {"Inference-Header-Content-Length": str(len(head))}
    with serve(folder / "m.pt", head + image.numpy().tobytes(), headers=headers) as server:
        server.load(8, 2)
        served, direct = server.load(8, 3 * seconds).rate, max(map(in_process, (1, 8)))
    print(
        f"| ResNet-18, binary, 8 connections | {served:.1f} a second | "
        f"{direct:.1f} in process | {served / direct:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows", nargs="*", default=[*SIZES, "gRPC", "Fair"], help="Small, Large, gRPC, Fair, ResNet"
    )
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=PYTHON")
    parser.add_argument(
        "--earlier", metavar="PYTHON", help="one with an earlier jitney, in place of the peers"
    )
    parser.add_argument("--seconds", type=int, default=3)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", message=r"`torch\.jit\.")
    traced = Path(__file__).resolve().parents[1] / "build/resnet18.pt"
    if "ResNet" in options.rows and not traced.exists():
        import pretrained

        pretrained.trace(pretrained.ResNet18, (torch.randn(1, 3, 224, 224),), traced)
    isolate()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        for name in options.rows:
            if name in SIZES and options.earlier:
                beside_earlier(name, Path(folder), options.earlier)
            elif name in SIZES:
                compare(
                    name,
                    Path(folder),
                    dict(entry.split("=") for entry in options.peer),
                    options.seconds,
                )
            elif name == "gRPC":
                over_grpc(Path(folder), options.seconds)
            elif name == "Fair":
                fair_shares(Path(folder), options.seconds)
            else:
                resnet(Path(folder), traced, options.seconds)


if __name__ == "__main__":
    main()
