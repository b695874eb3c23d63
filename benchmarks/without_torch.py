"""The engine without torch: its size, a C program's start and memory, and the time of a call.

It needs ONNX Runtime's headers: `make build/onnxruntime`.
"""

import argparse
import functools
import math
import statistics
import subprocess
import time
import warnings
from collections import defaultdict
from pathlib import Path

import jitney
import jitney_engine
import torch
from harness import measure, onnxruntime, processor_name
from torch import Tensor, nn
from zoo.cache import DEFAULT_FOLDER, load_case
from zoo.catalog import ARCHITECTURES
from zoo.weights import randomize

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "build/standalone"
TORCH = Path(torch.__file__).parent
LIBRARIES = {
    "jitney": Path(jitney.include_path).with_name("lib") / "libjitney_engine.so",
    "ONNX Runtime": next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")),
    "libtorch": TORCH / "lib/libtorch_cpu.so",
}


def build_programs() -> None:
    (FOLDER / "libonnxruntime.so.1").unlink(missing_ok=True)
    (FOLDER / "libonnxruntime.so.1").symlink_to(LIBRARIES["ONNX Runtime"])
    headers = next((ROOT / "build/onnxruntime/include").rglob("onnxruntime_cxx_api.h")).parent
    for (name, library), source, include in zip(
        LIBRARIES.items(),
        ("engine.c", "onnxruntime.cpp", "libtorch.cpp"),
        (jitney.include_path, headers, TORCH / "include"),
        strict=True,
    ):
        compiler = ["cc"] if source.endswith(".c") else ["c++", "-std=c++20"]
        linked = [library, *[library.with_name("libc10.so")] * (name == "libtorch")]
        files = [ROOT / "benchmarks/programs" / source, *linked, "-o", FOLDER / name]
        flags = ["-O2", f"-I{include}", f"-Wl,-rpath,{library.parent}:{FOLDER}"]
        if not (FOLDER / name).exists():
            subprocess.run([*compiler, *flags, *map(str, files)], check=True)


def write_files(name: str, module: nn.Module, x: Tensor) -> list[tuple[str, Path]]:
    """Each runtime's file. ONNX Runtime also gets one that it has optimized beforehand."""
    pt, onnx, ort, own = (FOLDER / f"{name}.{end}" for end in ("pt", "onnx", "ort", "jitney"))
    traced = torch.jit.trace(module, x, check_trace=False)
    torch.jit.freeze(traced).save(str(pt))
    torch.onnx.export(module, (x,), onnx, dynamo=False, input_names=["x"], output_names=["y"])
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(ort), 3
    onnxruntime.InferenceSession(onnx, options)
    jitney.compile(traced, own, x, dynamic=False)
    return [("jitney", own), ("ONNX Runtime", onnx), ("ONNX Runtime", ort), ("libtorch", pt)]


def print_programs(title: str, module: nn.Module, shape: tuple[int, ...], calls: int) -> None:
    x = ((torch.arange(math.prod(shape)) % 17 - 8) / 4).view(shape)
    files, expected = write_files(title.split()[0], module, x), module(x)
    runs = defaultdict(list)
    for _ in range(7):
        for runtime, file in files:
            command = list(map(str, [FOLDER / runtime, file, calls, *shape]))
            start = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
                assert process.stdout
                answer, peak = map(float, process.stdout.readline().split())
                first = time.perf_counter() - start
                runs[runtime, file].append((first, peak, float(process.stdout.read())))
            assert abs(answer - expected[0, 0]) < 1e-4 * expected.abs().max()
    print(f"\n| {title} | First answer, ms | Peak, MiB | A call, µs |\n|---|--:|--:|--:|")
    for (runtime, file), rows in runs.items():
        first, peak, call = map(statistics.median, zip(*rows, strict=True))
        cells = f"{first * 1e3:.1f} | {peak / 1024:.1f} | {call * 1e6:.2f}"
        print(f"| {runtime}, {file.suffix} | {cells} |")


def print_calls(names: list[str]) -> None:
    print("\n| From Python | jitney_engine, ms | Over jitney.load, 1 thread | 2 threads |")
    print("|---|--:|--:|--:|")
    for name in names:
        case, cells = load_case(name, 1, DEFAULT_FOLDER), []
        jitney.compile(case.traced, FOLDER / "model.jitney", case.inputs, dynamic=False)
        hosted = functools.partial(jitney.load(case.traced), *case.inputs)
        for threads in 1, 2:
            torch.set_num_threads(threads)
            model = jitney_engine.load(FOLDER / "model.jitney", threads)
            alone = functools.partial(model, *(x.numpy() for x in case.inputs))
            times = measure({"alone": alone, "hosted": hosted})
            cells += [f"{times['alone'] * 1e3:.3g}"] * (threads == 1)
            cells.append(f"{times['hosted'] / times['alone']:.2f}")
        print(f"| {ARCHITECTURES[name].title} | {' | '.join(cells)} |", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["programs", "calls"])
    parser.add_argument(
        "--models", nargs="+", default=["resnet18", "mobilenetv2", "minilm", "lstm", "policy"]
    )
    options = parser.parse_args()
    warnings.filterwarnings("ignore")
    FOLDER.mkdir(parents=True, exist_ok=True)
    print(f"{processor_name()}, {jitney.cpu_capability()} kernels\n")
    if options.part != "calls":
        for name, library in LIBRARIES.items():
            subprocess.run(["strip", library, "-o", FOLDER / "stripped"], check=True)
            print(f"{name}: {(FOLDER / 'stripped').stat().st_size / 1e6:.1f} MB")
        build_programs()
        mobilenet = ARCHITECTURES["mobilenetv2"].build().eval().requires_grad_(False)
        randomize(mobilenet, ARCHITECTURES["mobilenetv2"].inputs(1))
        print_programs("MobileNetV2", mobilenet, (1, 3, 224, 224), calls=1)
        layers = nn.Linear(48, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 12)
        print_programs("MLP 48-256-128-12", nn.Sequential(*layers).eval(), (1, 48), calls=1000)
    if options.part != "programs":
        print_calls(options.models)


if __name__ == "__main__":
    main()
