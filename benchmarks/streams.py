"""64 silero-vad streams over HTTP, with their steps batched and with each step run alone.

It needs wrk, and runs in a network namespace that has only loopback.
"""

import argparse
import json
import statistics
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

import jitney
import torch
from harness import measure
from servers.isolation import isolate
from servers.load import free_port, started

STREAMS, SAMPLES, RATE = 64, 512, 16000
_JSON_BYTES = 320


class Idle(torch.nn.Module):
    """Its rate is the limit that HTTP and the client set."""

    def forward(self, x: torch.Tensor, sr: int) -> torch.Tensor:
        return x[:, :1]


def time_the_model(model: jitney.Model) -> None:
    torch.set_num_threads(1)
    calls = {str(n): partial(model.stream(), torch.randn(n, SAMPLES), RATE) for n in (1, 32)}
    for rows, seconds in measure(calls).items():
        print(f"The model alone, batch {rows}: {seconds / int(rows) * 1e6:.0f} µs a step")


def step(stream: int, start: bool) -> bytes:
    """A request for 32 ms of audio, which travels as binary data."""
    size = {"binary_data_size": 4 * SAMPLES}
    inputs = [
        {"name": "x", "datatype": "FP32", "shape": [1, SAMPLES], "parameters": size},
        {"name": "sr", "datatype": "INT64", "shape": [], "data": [RATE]},
    ]
    head = {"inputs": inputs, "parameters": {"sequence_id": stream + 1, "sequence_start": start}}
    audio = torch.randn(SAMPLES, generator=torch.Generator().manual_seed(stream)) / 10
    return json.dumps(head).encode().ljust(_JSON_BYTES) + audio.numpy().tobytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=2)
    parser.add_argument("--earlier", metavar="PYTHON", help="one with an earlier jitney, to add")
    arguments = parser.parse_args()
    isolate()
    commands = {
        "batched": [sys.executable, "vad"],
        "--batching off": [sys.executable, "vad", "--batching", "off"],
        "a model that does nothing": [sys.executable, "idle"],
    } | ({"earlier": [arguments.earlier, "vad"]} if arguments.earlier else {})
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        source = distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit")
        example, path = {"x": torch.randn(1, SAMPLES), "sr": RATE}, Path(folder, "vad.pt")
        jitney.prepare(str(source), path, example, free={("x", 0): "batch"})
        jitney.save(Idle(), Path(folder, "idle.pt"), tuple(example.values()))
        time_the_model(jitney.load(path))
        servers = {}
        for name, (python, model, *flags) in commands.items():
            port, headers = free_port(), {"Inference-Header-Content-Length": str(_JSON_BYTES)}
            command = (
                python,
                "-m",
                "jitney_cli",
                "serve",
                f"{folder}/{model}.pt",
                "--port",
                port,
                *flags,
            )
            url = f"http://127.0.0.1:{port}/v2/models/{model}/infer"
            servers[name] = stack.enter_context(started(command, url, step(0, True), headers))
        rates: dict[str, list[float]] = {name: [] for name in servers}
        bodies = [step(stream, False) for stream in range(STREAMS)]
        for _ in range(5):
            for name, server in servers.items():
                for stream in range(STREAMS):  # The last round's clients left in mid-sequence.
                    replace(server, body=step(stream, True)).ask()
                result = server.load(STREAMS, arguments.seconds, bodies)
                if result.refused:
                    raise RuntimeError(f"{name} refused {result.refused} steps")
                rates[name].append(result.rate)
    ours = statistics.median(rates["batched"])
    for name, own in rates.items():
        rate = statistics.median(own)
        print(f"{name}: {rate:.0f} steps/s ({min(own):.0f} to {max(own):.0f}), {ours / rate:.2f}x")


if __name__ == "__main__":
    main()
