"""Triton's and TorchServe's own kinds of model in `jitney serve`, beside those servers.

It needs wrk, and runs in a network namespace that has only loopback.
docs/python-models.md has the method.
"""

import argparse
import io
import json
import statistics
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import skimage.data
import torch
from model_archiver import ModelArchiver, ModelArchiverConfig
from PIL import Image
from serve import protocol_body, save_mlp
from servers.isolation import isolate
from servers.load import JSON, Running, free_port, started

ORIGINAL = Path(__file__).resolve().parent / "servers/original.py"
RESNET = Path(__file__).resolve().parents[1] / "build/resnet18.pt"
ECHO = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        inputs = [pb_utils.get_input_tensor_by_name(r, "input").as_numpy() for r in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("output", x)]) for x in inputs]
"""
TENSORS = """
max_batch_size: 64
input { name: "input" data_type: TYPE_FP32 dims: 64 }
output { name: "output" data_type: TYPE_FP32 dims: %d }
"""

Start = Callable[[], AbstractContextManager[Running]]


def jitney_on(folder: Path, route: str, body: bytes, headers: dict[str, str] = JSON) -> Start:
    port = free_port()
    command = (
        sys.executable,
        "-m",
        "jitney_cli",
        "serve",
        folder,
        "--port",
        port,
        "--allow-native-code",
    )
    return partial(started, command, f"http://127.0.0.1:{port}/{route}", body, headers, 120, True)


def put_model(folder: Path, config: str) -> None:
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(config)


def best_of(starts: Mapping[str, Start], connections: int) -> str:
    def rate(label: str) -> float:
        with starts[label]() as server:
            server.load(connections, 1)
            result = server.load(connections, 3).rate
        print(f"{label}: {result:,.0f} a second", file=sys.stderr)
        return result

    return max(starts, key=rate) if len(starts) > 1 else next(iter(starts))


def report(
    row: str, ours: Running, theirs: Running, label: str, connections: int, seconds: int
) -> None:
    """Three rounds in turns, after one to warm up."""
    rounds = [[s.load(connections, t).rate for s in (ours, theirs)] for t in (2, *[seconds] * 3)]
    own, other = map(statistics.median, zip(*rounds[1:], strict=True))
    print(f"| {row} | {own:,.1f} | {other:,.1f}, {label} | {own / other:.2f} |", flush=True)


def echo(folder: Path, python: str, seconds: int) -> None:
    body, route, peers = protocol_body(torch.randn(1, 64)), "v2/models/m/infer", {}
    for count, delay in ((1, 0), (2, 0), (1, 1000), (2, 1000), (2, 4000), (3, 1000)):
        repository, port = folder / f"echo-{count}-{delay}", free_port()
        put_model(
            repository / "m",
            f'backend: "python" {TENSORS % 64} instance_group {{ count: {count} kind: KIND_CPU }} '
            f"dynamic_batching {{ max_queue_delay_microseconds: {delay} }}",
        )
        (repository / "m/1/model.py").write_text(ECHO)
        command = python, ORIGINAL, "triton", repository, port
        peers[f"Triton ({count} instances, delay {delay} µs)"] = partial(
            started, command, f"http://127.0.0.1:{port}/{route}", body, gently=True
        )
    label = best_of(peers, 64)
    with jitney_on(folder / "echo-1-0", route, body)() as ours, peers[label]() as theirs:
        report("A Python model that echoes", ours, theirs, label, 64, seconds)


def ensemble(folder: Path, seconds: int) -> None:
    repository, steps = folder / "ensemble", []
    names = ["input", "first", "second", "output"]
    for index in range(3):
        (repository / f"mlp{index}/1").mkdir(parents=True)
        row = save_mlp(repository / f"mlp{index}/1/model.pt", (64, 256, 64 if index < 2 else 10))
        steps.append(
            f'step {{ model_name: "mlp{index}" model_version: -1 '
            f'input_map {{ key: "input" value: "{names[index]}" }} '
            f'output_map {{ key: "output" value: "{names[index + 1]}" }} }}'
        )
    config = f'platform: "ensemble" {TENSORS % 10} ensemble_scheduling {{ {" ".join(steps)} }}'
    put_model(repository / "m", config)
    with jitney_on(repository, "v2/models/m/infer", protocol_body(row))() as ours:
        alone = replace(ours, url=ours.url.replace("/m/", "/mlp2/"))
        report("An ensemble of three small MLPs", ours, alone, "the last one alone", 64, seconds)


def resnet(folder: Path, python: str, seconds: int, settings: list[str]) -> None:
    def store_with(name: str, config: str) -> Path:
        (store := folder / name).mkdir()
        (yaml := folder / "config.yaml").write_text(config)
        files = {"serialized_file": str(RESNET), "config_file": str(yaml) if config else None}
        archive = ModelArchiverConfig(
            "m", "image_classifier", "1.0", export_path=str(store), **files
        )
        ModelArchiver.generate_model_archive(archive)
        return store

    Image.fromarray(skimage.data.coffee()).save(photo := io.BytesIO(), "JPEG", quality=90)
    body, headers, peers = photo.getvalue(), {"Content-Type": "image/jpeg"}, {}
    for setting in settings:
        (workers, threads, batch), port = setting.split(","), free_port()
        config = (
            f"minWorkers: {workers}\nmaxWorkers: {workers}\nbatchSize: {batch}\nmaxBatchDelay: 10"
        )
        command = python, ORIGINAL, "torchserve", store_with(setting, config), port, threads
        peers[f"TorchServe ({workers} workers of {threads} threads, batch {batch})"] = partial(
            started, command, f"http://127.0.0.1:{port}/predictions/m", body, headers, 120
        )
    label = best_of(peers, 16)
    with ExitStack() as stack:
        starts = jitney_on(store_with("plain", ""), "predictions/m", body, headers), peers[label]
        ours, theirs = (stack.enter_context(start()) for start in starts)
        torch.testing.assert_close(
            json.loads(ours.ask()), json.loads(theirs.ask()), atol=1e-5, rtol=0
        )
        report("ResNet-18 with `image_classifier`", ours, theirs, label, 16, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", choices=["Echo", "Ensemble", "ResNet"])
    parser.add_argument("--triton", metavar="PYTHON", help="One that has nvidia-pytriton.")
    parser.add_argument(
        "--torchserve",
        metavar="PYTHON",
        default=sys.executable,
        help="One that has torchserve, torchvision and captum.",
    )
    parser.add_argument(
        "--settings",
        nargs="+",
        metavar="WORKERS,THREADS,BATCH",
        default=["2,1,1", "2,1,8", "1,2,8"],
        help="Those to try for TorchServe.",
    )
    parser.add_argument("--seconds", type=int, default=3)
    options = parser.parse_args()
    if "Echo" in options.rows and not options.triton:
        parser.error("Echo needs --triton")
    warnings.filterwarnings("ignore", message=r"`torch\.jit\.")
    if "ResNet" in options.rows and not RESNET.exists():
        import pretrained

        pretrained.trace(pretrained.ResNet18, (torch.randn(1, 3, 224, 224),), RESNET)
    isolate()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as name:
        if "Echo" in options.rows:
            echo(Path(name), options.triton, options.seconds)
        if "Ensemble" in options.rows:
            ensemble(Path(name), options.seconds)
        if "ResNet" in options.rows:
            resnet(Path(name), options.torchserve, options.seconds, options.settings)


if __name__ == "__main__":
    main()
