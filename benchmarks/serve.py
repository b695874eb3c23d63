"""`jitney serve`, with its default settings, beside other servers at their best for each row.

It needs wrk, and runs in a network namespace that has only loopback. The peers live in
environments of their own: see docs/performance.md.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

import jitney
import torch
from servers.isolation import isolate
from servers.load import Running, free_port, started
from torch import nn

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


def serve(path: Path, body: bytes, *flags: object, **more: Any) -> AbstractContextManager[Running]:
    port = free_port()
    command = sys.executable, "-m", "jitney_cli", "serve", path, "--port", port, *flags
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


def over_grpc(folder: Path, seconds: int) -> None:
    import asyncio

    import grpc
    from tritonclient.grpc import service_pb2

    row, port = save_mlp(folder / "m.pt", SIZES["Small"]), free_port()
    call = service_pb2.ModelInferRequest(model_name="m", raw_input_contents=[row.numpy().tobytes()])
    call.inputs.add(name="input", datatype="FP32", shape=row.shape)

    async def times(count: int) -> list[float]:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
            end, taken, data = time.perf_counter() + seconds, [], call.SerializeToString()

            async def ask() -> None:
                while (start := time.perf_counter()) < end:
                    await infer(data)
                    taken.append(time.perf_counter() - start)

            await asyncio.gather(*(ask() for _ in range(count)))
        return taken

    with serve(folder / "m.pt", protocol_body(row), "--grpc-port", port):
        many, one = asyncio.run(times(64)), asyncio.run(times(1))
    print(
        f"| Small, gRPC | {len(many) / seconds:,.0f} a second; "
        f"{statistics.median(one) * 1e3:.2f} ms alone |"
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
        "rows", nargs="*", default=[*SIZES, "gRPC"], help="Small, Large, gRPC, ResNet"
    )
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=PYTHON")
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
            if name in SIZES:
                compare(
                    name,
                    Path(folder),
                    dict(entry.split("=") for entry in options.peer),
                    options.seconds,
                )
            elif name == "gRPC":
                over_grpc(Path(folder), options.seconds)
            else:
                resnet(Path(folder), traced, options.seconds)


if __name__ == "__main__":
    main()
