"""One module as a trace, as a torch.export program and under torch.compile, on one thread.

A first answer includes loading or compiling, with torch.compile's cache empty. The first model also
pays for the imports that each way needs.
"""

import argparse
import copy
import functools
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jitney
import torch
from harness import Work, measure, processor_name
from zoo.catalog import ARCHITECTURES
from zoo.weights import randomize

WAYS = "Traced", ".pt2", 'backend="jitney"', "torch.compile's default"


def print_row(name: str, folder: Path, inductor: bool) -> None:
    architecture = ARCHITECTURES[name]
    module, inputs = architecture.build().eval().requires_grad_(False), architecture.inputs(1)
    randomize(module, inputs)
    expected = module(*inputs)
    torch.jit.trace(module, inputs, check_trace=False).save(str(folder / "m.pt"))
    torch.export.save(torch.export.export(module, inputs), folder / "m.pt2")
    torch.compiler.reset()
    makers: list[Callable[[], Any]] = [
        lambda: jitney.load(folder / "m.pt"),
        lambda: jitney.load(folder / "m.pt2"),
        lambda: torch.compile(module, backend="jitney"),
        lambda: torch.compile(copy.deepcopy(module), options={"freezing": True}),
    ]
    calls: dict[str, Work] = {}
    first = {}
    for way, make in zip(WAYS, makers if inductor else makers[:-1], strict=False):
        start = time.perf_counter()
        calls[way] = functools.partial(make(), *inputs)
        answer = calls[way]()
        first[way] = time.perf_counter() - start
        torch.testing.assert_close(answer, expected, rtol=0, atol=1e-4 * expected.abs().max())
    times = measure(calls, seconds=0.5)
    cells = (f"{times[way] * 1e3:.3g} ({first[way]:.1f} s)" for way in calls)
    print(f"| {architecture.title} | {' | '.join(cells)} |", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=["minilm", "resnet18", "mobilenetv2", "policy"]
    )
    parser.add_argument("--no-inductor", action="store_true", help="leave out the default backend")
    options = parser.parse_args()
    warnings.filterwarnings("ignore")
    torch.set_num_threads(1)
    print(f"{processor_name()}; ms for a call, and in brackets the time to the first answer\n")
    print(f"| Model | {' | '.join(WAYS)} |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        for name in options.models:
            print_row(name, Path(folder), not options.no_inductor)


if __name__ == "__main__":
    main()
