"""The CUDA kernels beside kornia, torch.compile and a float16 product, as Markdown tables.

Each is timed twice: called from Python, and replayed from a CUDA graph, which leaves only the
GPU's own time. Inputs take turns, so that a large one is not still in the cache.
"""

import argparse
import copy
import itertools
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jitney
import kornia
import torch
from harness import Work
from torch import Tensor, nn
from torch.nn import functional as F

ops = torch.ops.jitney
Cases = Iterator[tuple[str, Mapping[str, Work]]]

_CALLS = 16
_ROUNDS = 15
_WAITS_FOR_THE_GPU = ("kornia",)  # So no graph can hold it.


def _medians(batches: Mapping[str, Work]) -> dict[str, float]:
    rounds: dict[str, list[float]] = {name: [] for name in batches}
    for _, (name, batch) in itertools.product(range(_ROUNDS), batches.items()):
        torch.cuda.synchronize()
        start = time.perf_counter()
        batch()
        torch.cuda.synchronize()
        rounds[name].append((time.perf_counter() - start) / _CALLS)
    return {name: statistics.median(times) for name, times in rounds.items()}


def _repeated(work: Work) -> Work:
    def batch() -> None:
        for _ in range(_CALLS):
            work()

    batch()
    return batch


def _recorded(batch: Work) -> Work:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
        batch()
    return graph.replay


def _cells(batches: Mapping[str, Work]) -> str:
    times = _medians(batches)
    ours, peer = times.pop("jitney"), min(times, key=times.__getitem__)
    return f"{ours * 1e6:.1f} | {times[peer] * 1e6:.1f} {peer} | {times[peer] / ours:.2f}"


def _in_turns(function: Callable[[Any], object], values: list[Any]) -> Work:
    turns = itertools.cycle(values)
    return lambda: function(next(turns))


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)


def _sample(image: Tensor, inverse: Tensor, mode: str) -> Tensor:
    """Given the inverse, and in float32: both favour this peer."""
    height, width = image.shape[-2:]
    x, y = torch.arange(width, device="cuda"), torch.arange(height, device="cuda")[:, None]
    m = inverse[..., None, None]
    u, v, w = (m[:, k, 0] * x + m[:, k, 1] * y + m[:, k, 2] for k in range(3))
    grid = torch.stack([u / w * (2 / (width - 1)) - 1, v / w * (2 / (height - 1)) - 1], -1)
    return F.grid_sample(image, grid, mode, align_corners=True)


def _warps(shape: tuple[int, ...], mode: str, training: bool) -> Mapping[str, Work]:
    images = [torch.rand(shape, device="cuda", requires_grad=training) for _ in range(4)]
    tilt = torch.tensor([[0.98, 0.17, -9], [-0.17, 0.98, 21], [1e-5, 1e-5, 1]], device="cuda")
    matrix = tilt.repeat(shape[0], 1, 1).requires_grad_(training)
    inverse = matrix.detach().inverse().requires_grad_(training)
    incoming, compiled = torch.rand(shape, device="cuda"), _compiled(_sample)

    def work(function: Callable[[Tensor, Tensor], Tensor], m: Tensor) -> Work:
        if not training:
            return _in_turns(lambda x: function(x, m), images)
        return _in_turns(lambda x: torch.autograd.grad(function(x, m), (x, m), incoming), images)

    size: Any = shape[2:]
    return {
        "jitney": work(lambda x, m: ops.warp_perspective(x, m, None, mode), matrix),
        "kornia": work(lambda x, m: kornia.geometry.warp_perspective(x, m, size, mode), matrix),
        "grid_sample": work(lambda x, m: _sample(x, m, mode), inverse),
        "torch.compile": work(lambda x, m: compiled(x, m, mode), inverse),
    }


def warp() -> Cases:
    yield "bilinear, 3 x 1080p", _warps((1, 3, 1080, 1920), "bilinear", False)
    yield "bicubic, 3 x 1080p", _warps((1, 3, 1080, 1920), "bicubic", False)
    yield "bilinear, 64 x 3 x 224²", _warps((64, 3, 224, 224), "bilinear", False)
    yield "the same, and both gradients", _warps((64, 3, 224, 224), "bilinear", True)


def _cell(x: Tensor, weight: Tensor, bias: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    i, o, g = F.linear(torch.cat([h, x], 1), weight, bias).chunk(3, 1)
    c = c + F.elu(g) * i.sigmoid()
    return c.tanh() * o.sigmoid(), c


def _lltms(steps: int, batch: int, features: int, state: int, training: bool) -> Mapping[str, Work]:
    depth = state + features
    shapes = (steps, batch, features), (3 * state, depth), (3 * state,), *[(batch, state)] * 2
    given = [torch.randn(shape, device="cuda") for shape in shapes]
    given[1] /= math.sqrt(depth)
    xs, weight, bias, first_h, first_c = (x.requires_grad_(training) for x in given)

    def looped(cell: Callable[..., tuple[Tensor, Tensor]]) -> Tensor:
        h, c = first_h, first_c
        for x in xs.unbind():
            h, c = cell(x, weight, bias, h, c)
        return h

    def work(forward: Callable[[], Tensor]) -> Work:
        return (lambda: torch.autograd.grad(forward().sum(), given)) if training else forward

    compiled = _compiled(_cell)
    return {
        "jitney": work(lambda: ops.lltm_sequence(*given)[1] if steps > 1 else looped(ops.lltm)),
        "eager": work(lambda: looped(_cell)),
        "torch.compile": work(lambda: looped(compiled)),
    }


def lltm() -> Cases:
    for sizes in (1, 16, 32, 128), (20, 16, 32, 128), (20, 64, 512, 1024):
        name = "{} steps, batch {}, {} to {}".format(*sizes).replace("1 steps", "1 step")
        yield name, _lltms(*sizes, training=False)
        yield "the same, and its gradients", _lltms(*sizes, training=True)


def linear() -> Cases:
    layer = nn.Linear(4096, 4096).requires_grad_(False)
    halves = [copy.deepcopy(layer).cuda().half() for _ in range(_CALLS)]
    for bits in 8, 4, 2:
        packed = jitney.quantize(layer, bits)
        layers = [torch.jit.script(copy.deepcopy(packed).cuda()) for _ in range(_CALLS)]
        for rows in (1, 4, 16, 128, 512) if bits == 4 else (1, 16):
            x = torch.randn(rows, 4096, device="cuda")
            half = x.half()
            yield (
                f"4096², {bits} bits, {rows} row{'s' * (rows > 1)}",
                {
                    "jitney": _in_turns(lambda f, x=x: f(x), layers),  # type: ignore[misc]
                    "float16": _in_turns(lambda f, x=half: f(x), halves),  # type: ignore[misc]
                },
            )


def main() -> None:
    suites = {suite.__name__: suite for suite in (warp, lltm, linear)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", choices=suites)
    chosen = parser.parse_args().suite
    if not (torch.cuda.is_available() and jitney.has_cuda_kernels()):
        parser.error("this needs a GPU, and a jitney built with its CUDA kernels")
    warnings.filterwarnings("ignore")
    torch._dynamo.config.recompile_limit = 64
    torch.cuda.set_stream(torch.cuda.Stream())
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; times in µs")
    for name in [chosen] if chosen else suites:
        print(f"\n| {name} | Called | Peer | Ratio | In a graph | Peer | Ratio |")
        print("|---|--:|---|--:|--:|---|--:|")
        for work, candidates in suites[name]():
            called = {who: _repeated(call) for who, call in candidates.items()}
            graphs = {w: _recorded(b) for w, b in called.items() if w not in _WAITS_FOR_THE_GPU}
            print(f"| {work} | {_cells(called)} | {_cells(graphs)} |", flush=True)


if __name__ == "__main__":
    main()
